import itertools
import json
import math

import pytest
import torch

from pyuqfast import Scorer
from pyuqfast.engine.models import loading
from tests.models import (
    CHAT,
    GPT2,
    SMOL,
    brief_writer,
    count_tokens,
    recite,
    tiny_tokenizer,
    tiny_writer,
)

PROMPT = "Q: How many are left?\nA:"
QUESTION = "Tom has 3 apples and buys 4 more. How many apples does he have?"


def reciter(text, tokenizer=None, prompt=PROMPT, **options):
    """A scorer whose model writes `text` after the prompt, and a count of its forward passes."""
    tokenizer = tokenizer or tiny_tokenizer()
    model = tiny_writer(tokenizer)
    scorer = Scorer(model, tokenizer, template=None, **options)
    recite(model, tokenizer.encode(prompt + text))
    return scorer, count_tokens(model)


@pytest.fixture(scope="module")
def scorer():
    return Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), template=None)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize(
    ("kept", "more", "answer"),
    [
        (" So the answer is 18.5.", " And on and on", "18.5"),
        (" The answer is 14 - 2 = 12.", "\nQ: More?", "12"),
        (' The answer is "St. Louis".', "</s>", "st. louis"),
        (r" It is \boxed{-5}", " so on and on", "-5"),
        (r" It is \boxed{\frac{1}{2}}", "</s>", "0.5"),  # "}}" is one token
        (" <think>The answer is 1. No.</think> Answer: (B)", "\nand on", "B"),
    ],
)
def test_a_path_stops_once_its_answer_is_complete(kind, kept, more, answer):
    scorer, passes = reciter(kept + more, tiny_tokenizer(kind))
    estimate = scorer.ask(PROMPT, n_paths=2)
    assert [(p.text, p.answer, p.status) for p in estimate.paths] == [(kept, answer, "ok")] * 2
    assert estimate.mean == pytest.approx(1)
    assert len(passes) <= len(tiny_tokenizer(kind).encode(kept)) + 4


def test_text_that_is_split_across_tokens_comes_out_whole():
    estimate = reciter(" Größe → 東京. The answer is 東京.</s>")[0].ask(PROMPT, n_paths=1)
    assert (estimate.paths[0].text, estimate.answer) == (
        " Größe → 東京. The answer is 東京.",
        "東京",
    )
    assert estimate.mean == pytest.approx(1)


def test_a_path_that_is_cut_off_casts_no_vote_and_says_so():
    scorer, _ = reciter(" So 3 and\nThe answer is 3.</s>")
    limit = len(tiny_tokenizer().encode(" So 3 and", add_special_tokens=False))
    estimate = scorer.ask(PROMPT, n_paths=2, max_new_tokens=limit)
    assert {(p.answer, p.finish_reason) for p in estimate.paths} == {(None, "length")}
    assert "2 cut off by max_new_tokens" in str(estimate)


@pytest.mark.parametrize(
    ("prompt", "template", "reply", "forced", "answer"),
    [
        ("What is 3 + 4?", "{question}", " Hm, so", "7", "7"),  # our template asked for one
        ("What is 3 + 4?", None, " Hm, so", "7", None),
        ("Can cats fly?", None, " Cats cannot fly, sadly", "yes", None),
        ("Hi, thanks for your help!", None, " Yes, any time, my friend", "yes", None),
    ],
)
def test_forcing_never_invents_a_conclusion(prompt, template, reply, forced, answer):
    tokenizer = tiny_tokenizer()
    model, asked = tiny_writer(tokenizer), f"{prompt}{reply}\nThe answer is {forced}.</s>"
    scorer, script = Scorer(model, tokenizer, template=template), tokenizer.encode(asked)
    script[len(tokenizer.encode(prompt + reply))] = tokenizer.eos_token_id
    recite(model, script)
    assert scorer.ask(prompt, n_paths=1).answer == answer


def test_the_spelling_is_that_of_most_paths(scorer):
    paths = [f" The answer is {x}." for x in ("**$1,250.00**", "$1,250.00", "1250")]
    estimate = scorer.score(PROMPT, paths)
    assert (estimate.answer, estimate.spelling) == ("1250", "$1,250.00")


def test_the_default_limit_is_1024_tokens():
    assert reciter(" Answer: 7</s>")[0].ask(PROMPT, n_paths=1).settings["max_new_tokens"] == 1024


def test_an_answer_that_is_cut_in_two_is_finished():
    scorer, _ = reciter(" The answer is 246.</s>")
    limit = len(tiny_tokenizer().encode(" The answer is 24", add_special_tokens=False))
    assert scorer.ask(PROMPT, n_paths=1, max_new_tokens=limit).answer == "246"


def test_a_thought_that_the_prompt_opened_casts_no_vote():
    thought, prompt = "\nThe answer is 1. But", PROMPT + " <think>"
    scorer, _ = reciter(f"{thought}\n</think>\n\nThe answer is 7.</s>", prompt=prompt)
    limit = len(tiny_tokenizer().encode(thought, add_special_tokens=False))
    answers = [scorer.ask(prompt, n_paths=1, max_new_tokens=n).answer for n in (limit, 99)]
    assert answers == [None, "7"]


def test_a_path_cannot_end_before_it_has_text():
    scorer, _ = reciter("</s>" * 40)
    for path in scorer.ask(PROMPT, n_paths=8, seed=0).paths:
        assert path.text.partition("The answer is")[0].strip()


def test_no_answer_is_a_result(scorer):
    estimate = scorer.score(PROMPT, ["", "Who knows"])
    assert (estimate.status, estimate.answer, estimate.mean, estimate.nll) == (
        "no_answer",
        *[None] * 3,
    )
    assert [path.logprob for path in estimate.paths] == [None, None]
    assert str(estimate) == "no answer in 2 paths: It states no short answer"


def test_scoring_after_sampling_forwards_only_tokens_that_were_not_sampled():
    tokenizer, text = tiny_tokenizer(), " a b c d e f g h i j k l m n. The answer is 7.</s>"
    model, script = (
        tiny_writer(tokenizer, hidden_size=256),
        torch.tensor(tokenizer.encode(PROMPT + text)),
    )
    scorer, passes = Scorer(model, tokenizer, template=None, draft_rows=0), count_tokens(model)

    def recite_in_the_trunk(_, arguments, keywords, output):
        output.last_hidden_state = 10 * model.lm_head.weight[script[keywords["position_ids"] + 1]]

    model.model.register_forward_hook(recite_in_the_trunk, with_kwargs=True)
    assert scorer.ask(PROMPT, n_paths=4).mean == pytest.approx(1)
    assert sum(passes) == len(script) - 1


def test_with_a_hook_on_the_logits_scoring_forwards_the_cue_and_the_answer_again():
    text = " a b c d e f g h i j k l m n o p q r s t u v w x y z. The answer is 7.</s>"
    scorer, passes = reciter(text, draft_rows=0)
    assert scorer.ask(PROMPT, n_paths=4).mean == pytest.approx(1)
    assert 0 < sum(passes) - (len(tiny_tokenizer().encode(PROMPT + text)) - 1) <= 4


def test_the_sampling_temperature_does_not_reach_the_score():
    tokenizer = tiny_tokenizer()
    model, (first, second) = tiny_writer(tokenizer), tokenizer.convert_tokens_to_ids(["7", "8"])
    scorer = Scorer(model, tokenizer, template=None)
    script = tokenizer.encode(PROMPT + " The answer is 7</s>")

    def hesitate(_, arguments, keywords, output):
        at = keywords["position_ids"][0, keywords["logits_to_keep"]] == script.index(first) - 1
        output.logits[0, at, first], output.logits[0, at, second] = 102, 100

    recite(model, script)
    model.register_forward_hook(hesitate, with_kwargs=True)
    estimate = scorer.ask(PROMPT, temperature=0.5, seed=0)
    assert (estimate.answer, estimate.mean) == ("7", pytest.approx(0.8808, abs=1e-4))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_result_depends_on_the_seed_and_the_prompt_alone(device):
    model = brief_writer(tiny_tokenizer()).to(device)
    prompts, options = (
        ["One?", "Two, two?", "Three?"],
        {"n_paths": 3, "max_new_tokens": 8, "seed": 5},
    )
    scorer = Scorer(model, tiny_tokenizer(), template="Q: {question} {x}\nA:")
    plain = Scorer(model, tiny_tokenizer(), template="Q: {question} {x}\nA:", backend="plain")
    batched = list(scorer.ask_many(prompts[::-1], **options))[::-1]
    for prompt, together in zip(prompts, batched, strict=True):
        for alone in scorer.ask(prompt, **options), plain.ask(prompt, **options):
            assert [path.text for path in alone.paths] == [path.text for path in together.paths]
            assert alone.nll == pytest.approx(together.nll, abs=1e-3)


def test_many_is_lazy_and_a_bad_item_ends_nothing(scorer):
    good = (PROMPT, [" Answer: 4"])
    bad = [("", ["x"]), (PROMPT, []), (None, ["x"]), (PROMPT, "x"), 3, ("x " * 3000, ["x"])]
    results = scorer.score_many(itertools.chain([good], bad, itertools.repeat(good)))
    first = list(itertools.islice(results, 8))
    assert [e.status for e in first] == ["ok", *["error"] * 6, "ok"]
    assert "prompt is empty" in first[1].error


def test_results_come_out_before_a_failure_of_the_input(scorer):
    def pairs():
        yield PROMPT, [" Answer: 4"]
        raise OSError("disk")

    results = scorer.score_many(pairs())
    assert next(results).answer == "4"
    with pytest.raises(OSError, match="disk"):
        next(results)


def test_paths_are_shortened_to_fit_the_context():
    model = tiny_writer(tiny_tokenizer(), "gpt2", max_position_embeddings=128)
    estimate = Scorer(model, tiny_tokenizer(), template=None).ask(PROMPT, n_paths=4, seed=0)
    assert "length" in [path.finish_reason for path in estimate.paths]


def test_to_dict_is_strict_json():
    tokenizer = tiny_tokenizer()
    model, four = tiny_writer(tokenizer), tokenizer.convert_tokens_to_ids("4")
    scorer = Scorer(model, tokenizer, template=None)
    model.lm_head.register_forward_hook(
        lambda _, x, out: out[..., four].fill_(-math.inf) is None or None
    )
    estimate = scorer.score(PROMPT, [" Answer: 4"])
    assert (estimate.mean, estimate.nll) == (0, math.inf)
    plain = json.loads(json.dumps(estimate.to_dict(), allow_nan=False))
    assert (plain["nll"], plain["paths"][0]["logprob"], plain["mean"]) == (None, None, 0)


def test_a_chat_has_one_bos_and_goes_through_its_template_as_it_is():
    tokenizer = tiny_tokenizer(chat=CHAT)
    model = tiny_writer(tokenizer)
    chat, raw = Scorer(model, tokenizer), Scorer(model, tokenizer, template=None)
    found = chat.score([{"role": "user", "content": "Hi"}], ["Answer: 4"])
    for text in "<s>user: Hi</s>\nassistant:\n", "user: Hi</s>\nassistant:\n":
        assert raw.score(text, ["Answer: 4"]).nll == pytest.approx(found.nll, abs=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.ask(" \n"), ValueError, "prompt is empty"),
        (lambda s: s.ask([]), ValueError, "prompt is empty"),
        (lambda s: s.ask(5), TypeError, "string or a list of chat messages"),
        (lambda s: s.ask(["Hi"]), TypeError, "Message 0"),
        (lambda s: s.ask([{"role": "user", "content": "Hi"}]), ValueError, "no chat template"),
        (lambda s: s.ask("\ud800"), ValueError, "broken character"),
        (lambda s: s.ask("x " * 3000), ValueError, "context is 2,048"),
        (lambda s: s.ask("x" * 5_000_000), ValueError, "limit is 4,000,000"),
        (lambda s: s.ask("x", temperature=-1), ValueError, "temperature"),
        (lambda s: s.ask("x", measures=["luck"]), ValueError, "luck"),
        (lambda s: s.ask_many(["x"], n_paths=0), ValueError, "n_paths"),
        (lambda s: s.ask_many("x"), TypeError, "list or an iterator"),
        (lambda s: s.score("x", []), ValueError, "no paths"),
        (lambda s: s.score("x", [None]), TypeError, "Path 0 must be a string"),
        (lambda s: s.score("x", ["x " * 3000]), ValueError, "context is 2,048"),
        (lambda s: s.score("x", ["y"], answer=""), ValueError, "not an answer"),
        (
            lambda s: Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), template="{q}"),
            ValueError,
            "template",
        ),
        (lambda s: Scorer(tiny_writer(tiny_tokenizer()), None), TypeError, "tokenizer"),
        (
            lambda s: Scorer.from_pretrained("/no/such/model"),
            ValueError,
            "Could not find the model",
        ),
        (lambda s: Scorer.from_pretrained(SMOL, dtype="int3"), ValueError, "dtype must be one of"),
        (lambda s: Scorer.from_pretrained(SMOL, device="cuda:99"), ValueError, "not available"),
    ],
)
def test_bad_input_is_named(scorer, call, error, message):
    with pytest.raises(error, match=message):
        call(scorer)


@pytest.mark.hub
@pytest.mark.parametrize(("name", "least"), [(SMOL, 4), (GPT2, 1)])
@pytest.mark.long
def test_real_models_reach_the_cue_and_score_as_their_text_does(name, least):
    scorer = Scorer.from_pretrained(name, dtype="float32", answer_type="number")
    asked = scorer.ask(QUESTION, n_paths=6, max_new_tokens=64, seed=0)
    assert sum(path.status == "ok" for path in asked.paths) >= least
    scored = scorer.score(QUESTION, [path.text for path in asked.paths])
    assert scored.answer == asked.answer
    assert scored.mean == pytest.approx(asked.mean, abs=1e-4)


@pytest.fixture(scope="module")
def smol():
    return loading.load(SMOL, "cpu", "float32", None, keeps_16_bits=False)


@pytest.mark.hub
def test_a_question_that_the_model_invents_is_not_answered(smol):
    template = "Question: What is 2 + 2?\nAnswer: 4\n\nQuestion: {question}\nAnswer:"
    scorer = Scorer(*smol, template=template)
    assert scorer.ask("What is 3 + 4?", n_paths=1, temperature=0).answer == "7"


@pytest.mark.hub
@pytest.mark.long
def test_a_chat_has_an_answer_only_if_it_asks_for_a_short_one(smol):
    texts = ["Hi, thanks for your help!", "Should I quit my job?", "What is the capital of France?"]
    chats = [[{"role": "user", "content": text}] for text in texts]
    found = Scorer(*smol).ask_many(chats, n_paths=2, max_new_tokens=160, seed=0)
    assert [estimate.answer for estimate in found] == [None, None, "paris"]


def test_a_begun_reply_keeps_its_last_space_and_its_cue():
    tokenizer = tiny_tokenizer(chat=CHAT.replace("m.content", "m.content | trim"))
    scorer = Scorer(tiny_writer(tokenizer), tokenizer)

    def score(start, path):
        chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": start}]
        return scorer.score(chat, [path])

    expected = score("The answer is", " 7, since 3 + 4 = 7. I hope that helps.")
    assert score("The answer is ", "7.").nll == pytest.approx(expected.nll, abs=1e-4)
    assert expected.answer == score("<answer>", "7</answer>").answer == "7"
