"""What a policy for decisions does on intents: new ones, rare ones, and drift. See docs/quality.md.

    python -m benchmarks.loop_study INTENTS.jsonl [--model NAME] [--saved FOLDER] [--draws N]

A record has `set`, `input`, `questions` and `gold`. Each figure is a mean over random splits. The
estimates are kept in `--saved`, so that a second study does not run the model again.
"""

import functools
import json
import time
import warnings
from pathlib import Path

import numpy as np
import typer

from pyuqfast import Policy, Scorer, read_results
from pyuqfast.calibration.policy import drift_under

TRAFFIC = 200  # records in a test of drift


def fitted(pairs, **options):
    """At the lowest risk from 0.1 that the records support."""
    for risk in 0.1, 0.2, 0.3, 0.5, 0.7:
        try:
            return Policy.fit(*zip(*pairs, strict=True), risk=risk, **options)
        except ValueError:
            continue
    raise ValueError("These records support no policy.")


def splits(pairs, size, draws, **options):
    """Yield a policy that is fitted on so many records, and the others as it judges them."""
    for seed in range(draws):
        shuffled = [pairs[i] for i in np.random.default_rng(seed).permutation(len(pairs))]
        policy = fitted(shuffled[:size], **options)
        yield policy, [(policy.apply(estimate), gold) for estimate, gold in shuffled[size:]]


def decisions_of(judged):
    return [(one, gold[name]) for e, gold in judged for name, one in e.decisions.items()]


def figures(policy, judged):
    decisions = decisions_of(judged)
    given = [one.value == gold for one, gold in decisions if not one.abstain]
    is_supported = policy.risk == 0.1
    return {
        "right": np.mean([one.value == gold for one, gold in decisions]),
        "answered at a risk of 0.1": is_supported * len(given) / len(decisions),
        "wrong among those": 1 - np.mean(given) if is_supported else np.nan,
        "unfamiliar": np.mean([estimate.unfamiliar for estimate, _ in judged]),
    }


def of_new_inputs(policy, judged, new):
    """The usual records are drawn with no replacement, as far as there are enough."""
    new = [policy.apply(estimate) for estimate, _ in new]
    usual = [estimate for estimate, _ in judged]
    rng = np.random.default_rng(0)

    def drifted(count):
        size = min(TRAFFIC - count, len(usual))
        count = size * count // (TRAFFIC - count)
        some = [usual[i] for i in rng.permutation(len(usual))[:size]]
        some += [new[i] for i in rng.permutation(len(new))[:count]]
        return drift_under(policy, some)["drifted"]

    return figures(policy, judged) | {
        "abstentions on the new": np.mean([estimate.abstain for estimate in new]),
        "drift found in a fifth": np.mean([drifted(TRAFFIC // 5) for _ in range(10)]),
        "false alarms": np.mean([drifted(0) for _ in range(10)]),
    }


def of_tags(policy, judged):
    true = [one for one, gold in decisions_of(judged) if gold]
    missed = np.mean([not (one.value or one.abstain) for one in true])
    return figures(policy, judged) | {"true tags answered no": missed}


def show(title, rows):
    rows = list(rows)
    means = (f"{name} {np.nanmean([row[name] for row in rows]):.3f}" for name in rows[0])
    print(f"{title}: {'; '.join(means)}", flush=True)


def without_every_fourth(record):
    question = record["questions"]["intent"]
    criteria = {x: y for i, (x, y) in enumerate(question["criteria"].items()) if i % 4 != 3}
    return record | {"questions": {"intent": question | {"criteria": criteria}}}


def time_of_the_embedder(model, records):
    scorers = [Scorer.from_pretrained(model, embedder=None), Scorer.from_pretrained(model)]
    for name, some in records.items():
        seconds = np.zeros((5, 2))
        for turn, number in np.ndindex(seconds.shape):
            began = time.perf_counter()
            for record in some[8 * turn : 8 * turn + 8]:
                scorers[number].decide(record["input"], record["questions"])
            seconds[turn, number] = time.perf_counter() - began
        ratio = np.median(seconds[1:, 1] / seconds[1:, 0])
        print(f"{name}: one call with the embedder takes {ratio:.3f} times as long", flush=True)


def main(
    source: Path,
    model: str = "ibm-granite/granite-4.0-350m",
    saved: Path = Path("build/loop-study"),
    draws: int = 10,
    timed: bool = True,
):
    warnings.simplefilter("ignore")
    records = {}
    for record in map(json.loads, source.read_text().splitlines()):
        records.setdefault(record["set"], []).append(record)
    scorer = functools.cache(lambda: Scorer.from_pretrained(model))
    saved.mkdir(parents=True, exist_ok=True)

    def decided(name, some):
        if not (path := saved / f"{name}.jsonl").exists():
            lines = (json.dumps(estimate.to_dict()) for estimate in scorer().decide_many(some))
            path.write_text("\n".join(lines))
        return list(zip(read_results(path), (x["gold"] for x in some), strict=True))

    banking77 = decided("banking77", records["banking77"])
    for size in 300, 60:
        show(f"banking77 from {size}", (figures(*x) for x in splits(banking77, size, draws)))

    asked = records["clinc"][0]["questions"]
    usual = decided("clinc", [x for x in records["clinc"] if x["questions"] == asked])
    others = [x | {"questions": asked} for x in records["clinc"] if x["questions"] != asked]
    travel = decided("travel", others)
    show("clinc from 100", (of_new_inputs(*x, travel) for x in splits(usual, 100, draws)))

    fewer = decided("fewer", [*map(without_every_fourth, records["banking77"])])
    options = fewer[0][0].decisions["intent"].probabilities
    usual = [pair for pair in fewer if pair[1]["intent"] in options]
    new = [pair for pair in fewer if pair[1]["intent"] not in options]
    show("15 intents from 250", (of_new_inputs(*x, new) for x in splits(usual, 250, draws)))

    tags = decided("nlu", records["nlu++"])
    for each_option in False, True:
        rows = (of_tags(*x) for x in splits(tags, 300, max(draws // 3, 1), each_option=each_option))
        show(f"nlu++ from 300, each_option={each_option}", rows)
    if timed:
        time_of_the_embedder(model, records)


if __name__ == "__main__":
    typer.run(main)
