"""What a release is asked, so that later ones can be held to its results and its files.

    python -m tests.release.cases tests/data/COMMIT [--files-only]

Run that with the release installed. It uses public names alone. `--files-only` leaves out the
seeded results, for a release in which they are those of the one before.
"""

import contextlib
import json
import shutil
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from pyuqfast import MEASURES, Engine, Ensemble, Scorer
from tests.logged_replies import calls, choice
from tests.models import CHAT, ids, tiny, tiny_tokenizer

FAMILIES = ["llama", "qwen3_moe", "gemma2", "phi3", "gpt2", "cohere", "mamba", "phi3_longrope"]
FIELDS = ("confidence", "mean", "std", "nll", "vote_share")
EVERY_MEASURE = [name for name in MEASURES if name not in FIELDS]
RUN = ["--model", "model", "--n-paths", "2", "--max-new-tokens", "4", "--dtype", "float32"]
UNSAMPLED = ["--model", "model", "--dtype", "float32"]
# For each kind of request, by how the names of its files begin.
OPTIONS = {
    "": RUN,
    "fields.": RUN,
    "sentences.": [*UNSAMPLED, "--sentences"],
    "decisions.": UNSAMPLED,
}
OTHER_RUNS = {
    "bad_rows": ["bad_rows.jsonl", "--no-model"],
    "logs": ["logs.jsonl", "--no-model", "--keep", "topic"],
    "decisions_by_flag": ["tickets.csv", "--questions", "questions.json", *UNSAMPLED],
}
QUESTIONS = {
    "sport": {"type": "choice", "instructions": "Which?", "criteria": ["football", "Paris", "18"]},
    "is_late": {"type": "noul", "instructions": "Is it late?"},
    "rating": {"type": "score", "instructions": "How good?", "criteria": ["low", "mid", "high"]},
}
PATHS = [
    " 3 + 4 = 7. The answer is 7.",
    " Half of 7 is 3 1/2. The answer is 3 1/2",
    " So the answer is 3",
    " It is $7.00\nAnswer: $7.00",
    " Who knows",
]


def model_of(name, seed=0, **changes):
    """Its weights depend on their names alone, and not on how transformers fills them."""
    model = tiny(name, "eager", vocab_size=403, max_position_embeddings=2048, **changes)
    for label, weight in model.named_parameters():
        rng = np.random.RandomState(zlib.crc32(f"{seed} {label}".encode()))
        values = torch.from_numpy(rng.standard_normal(weight.shape)).float()
        # A large head makes few tokens likely, so that rounding seldom turns a draw.
        scale = 0.8 if weight.shape[0] == 403 else 0.2
        weight.data = scale * values + (weight.dim() == 1 and "weight" in label)
    return model


def tokenizer_in(folder, chat=None):
    file = str(folder / "tokenizer.json")
    return PreTrainedTokenizerFast(
        tokenizer_file=file, bos_token="<s>", eos_token="</s>", chat_template=chat
    )


def results(name, folder):
    model, (prefix,) = model_of(name), ids(9)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*plain backend")
        engine = Engine(model)
        scorer = Scorer(model, tokenizer_in(folder), template="Q: {question}\nA:")
    options = {"n_paths": 3, "max_new_tokens": 6, "seed": 0}
    estimates = [
        scorer.ask("How many?", measures=EVERY_MEASURE, **options),
        scorer.score("How many?", PATHS, measures=EVERY_MEASURE),
        scorer.score("How many?", PATHS[:3]),
        scorer.score("How many?", PATHS, answer=3),
    ]
    if name == "llama":
        chat = Scorer(model, tokenizer_in(folder, CHAT), answer_type="number")
        estimates += chat.ask_many(["One?", "", [{"role": "user", "content": "Two?"}]], **options)
        estimates.append(scorer.ask("Why?", n_paths=9, max_new_tokens=40, early_stop=True, seed=1))
        other = Scorer(model_of("gpt2", seed=1), tokenizer_in(folder), template=None)
        estimates.append(Ensemble([scorer, other]).ask("Why?", temperature=0.5, **options))
    if name == "gpt2":
        estimates.append(Ensemble.from_dropout(scorer, n_members=2).ask("Why?", **options))
    return {
        "scores": engine.score(prefix, ids(0, 5, 11, seed=1), ids(1, 3, seed=2)).tolist(),
        "samples": [engine.sample(prefix, top_p=top_p, **options) for top_p in (1.0, 0.8)],
        "estimates": [estimate.to_dict() for estimate in estimates],
    }


def save_model(folder, to):
    model_of("llama").save_pretrained(to)
    tokenizer_in(folder).save_pretrained(to)


def command(*arguments):
    from pyuqfast.cli import app

    app(list(arguments), standalone_mode=False)


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def fit_and_apply(graded, kind):
    """A policy and a probe, and a short run with each. Their names begin with `kind`."""
    records, out = f"{kind}graded.jsonl", f"{kind}graded.out"
    policy, probe, options = f"{kind}policy.json", f"{kind}probe.safetensors", OPTIONS[kind]
    if kind == "sentences.":  # a test that downloads nothing cannot run the default checker
        options = [*options, "--checker", "none"]
    has_probe = kind != "decisions."
    write_lines(records, graded)
    command("run", records, "-o", out, *options)
    command("calibrate", out, "--risk", "0.3", "-o", policy)
    if has_probe:
        command("probe", records, "-o", probe, *options)
    write_lines(records, graded[:3])
    if has_probe:
        command("run", records, "-o", f"{kind}probed.jsonl", *options, "--probe", probe)
    command("run", records, "-o", f"{kind}decided.jsonl", *options, "--policy", policy)
    for scratch in Path().glob(f"{out}*"):
        scratch.unlink()


def graded_fields(i):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}, "to": {"type": "string"}}}
    paths = [json.dumps({"n": n, "to": "Paris"}) for n in (7, 7 + i % 3)]
    gold = {"n": 7 + 2 * (i % 3), "to": "Paris"}
    return {"question": f"Is it {i}?", "schema": schema, "paths": paths, "gold": gold}


def graded_sentences(i):
    first, is_wrong = f"The result is {i}. ", i % 3 == 0
    reply = first + ("Nobody knows why zebras hum." if is_wrong else "So the answer is football.")
    record = {"question": "What is it?", "context": f"{first}It is football.", "reply": reply}
    return record | {"unsupported": [[len(first), len(reply)]] * is_wrong}


def graded_decisions(i):
    gold = {
        "sport": "Paris" if i % 10 == 0 else "football",
        "is_late": i % 10 == 1,
        "rating": "low" if i % 10 == 2 else "high",
    }
    return {"id": i, "input": f"The result is {i}.", "questions": QUESTIONS, "gold": gold}


def write_other_runs():
    paths = {"paths": PATHS[:2], "gold": 7}
    Path("bad_rows.jsonl").write_text(f"{json.dumps(paths)}\nno JSON\n{json.dumps({'id': 5})}\n")
    replies = [choice("Answer:", (" 7", 0.5), "."), calls(("go", '{"to": 1}')), choice("Yes")]
    write_lines(
        "logs.jsonl", [{"choices": [one], "topic": "a", "correct": True} for one in replies]
    )
    Path("questions.json").write_text(json.dumps(QUESTIONS))
    Path("tickets.csv").write_text("input,sport\nOne.,Paris\nTwo.,\nThree.,football\n")
    for name, arguments in OTHER_RUNS.items():
        command("run", *arguments, "-o", f"{name}.out")


def write_files(folder):
    """A finished run, one cut short inside a line, Ray's shards but one, policies and probes."""
    save_model(folder, "model")
    records = [{"id": f"r{i}", "question": f"Is it {i}?", "gold": 7} for i in range(20)]
    for record in records[::3]:
        record["paths"] = PATHS[:2]
    write_lines("in.jsonl", records)
    command("run", "in.jsonl", "-o", "finished.jsonl", *RUN, "--seed", "3")
    command("run", "in.jsonl", "-o", "cut.jsonl", *RUN, "--seed", "3")
    Path("cut.jsonl").write_bytes(Path("cut.jsonl").read_bytes()[:5000])
    command("run", "in.jsonl", "-o", "shards", "--ray", *RUN, "--seed", "3")
    Path("shards/part-00000001.jsonl").unlink()

    # The model is random, so the grades are made to follow the vote.
    graded = [
        {"question": f"Is it {i}?", "paths": PATHS[i % 3 :][:1] + PATHS[:1], "gold": 7 + i % 3}
        for i in range(120)
    ]
    fit_and_apply(graded, "")
    fit_and_apply([*map(graded_fields, range(120))], "fields.")
    fit_and_apply([*map(graded_sentences, range(120))], "sentences.")
    fit_and_apply([*map(graded_decisions, range(240))], "decisions.")
    write_other_runs()
    shutil.rmtree("model")
    for file in [*Path().rglob("*run.json"), *Path("shards").iterdir()]:  # these name a whole path
        file.write_text(file.read_text().replace(str(Path("model").resolve()), "MODEL"))


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    tiny_tokenizer().backend_tokenizer.save(str(target / "tokenizer.json"), pretty=False)
    for family in [] if "--files-only" in sys.argv else FAMILIES:
        (target / f"{family}.json").write_text(json.dumps(results(family, target)) + "\n")
    with contextlib.chdir(target):
        write_files(target)
