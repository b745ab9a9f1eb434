"""The whole job on questions: what scoring adds, what batching gains, and how both scale."""

import math
import random
import time
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.report import OURS, Row
from benchmarks.workloads import Size, problems, request
from pyuqfast import Engine, Probe, Scorer
from pyuqfast.calibration.probing.fitted import Fitted
from pyuqfast.kinds.answer.record import AnswerRecord

pytestmark = pytest.mark.long


def test_what_voting_and_scoring_add_to_sampling(benchmark, rows, loaded, monkeypatch):
    scorer, marks, conclude = Scorer(*loaded), [], AnswerRecord.estimate_of
    assert scorer.ask("What is 2 + 3?", n_paths=4, seed=0).status == "ok"

    def marked(*arguments):
        marks.append(time.perf_counter())
        return conclude(*arguments)

    def run():
        for question, _ in problems(8):
            marks.append(time.perf_counter())
            scorer.ask(question, seed=0)
            marks.append(time.perf_counter())

    monkeypatch.setattr(AnswerRecord, "estimate_of", marked)
    benchmark.pedantic(run)
    starts, sampled, ends = (sum(marks[i::3]) for i in range(3))
    work = "ask, 8 questions x 16 paths"
    rows += [Row(work, "sampling", sampled - starts), Row(work, "with scoring", ends - starts)]


@pytest.mark.parametrize("name", [OURS, "one call each", "one call each, no prefix cache"])
@pytest.mark.parametrize("method", ["score", "ask"])
def test_many_questions_at_once(timed, loaded, method, name):
    if method == "ask" and "no prefix cache" in name:
        pytest.skip("slower still than with it")
    scorer = Scorer(*loaded, prefix_cache_tokens=0 if "no prefix cache" in name else 2048)
    options = {"n_paths": 4, "max_new_tokens": 64, "seed": 0} if method == "ask" else {}

    def run(pairs):
        if name != OURS:
            arguments = [pair[:1] if method == "ask" else pair for pair in pairs]
            return [getattr(scorer, method)(*some, **options) for some in arguments]
        items = [pair[0] if method == "ask" else pair for pair in pairs]
        return list(getattr(scorer, f"{method}_many")(items, **options))

    pairs, plain = list(problems(2, seed=1)), Scorer(*loaded, backend="plain")
    for (question, _), estimate in zip(pairs, run(pairs), strict=True):
        path = next(path for path in estimate.paths if path.answer == estimate.answer)
        expected = plain.score(question, [path.text])  # one path, since full passes are slow
        assert math.exp(path.logprob) == pytest.approx(expected.mean, abs=0.05)
    work = f"{method}_many, 64 questions x 4 paths"
    timed(work, name, lambda: run(list(problems(64))), rounds=1)


@pytest.mark.parametrize("factor", [1, 3, 10])
@pytest.mark.parametrize("grown", ["prompt", "paths", "records"])
def test_scaling(timed, loaded, grown, factor):
    model, rng = loaded[0], random.Random(factor)
    engine, vocab = Engine(model, prefix_cache_tokens=0), model.config.vocab_size
    if grown == "records":
        size, records = Size(64, 4, 32), 8 * factor
        name, tokens = f"{records} records", records * (64 + 4 * 35)
    else:
        size, records = Size(256, 8, 32), 1
        size = replace(size, **{grown: getattr(size, grown) * factor})
        name, tokens = f"prompt {size.prompt:,}, {size.paths} paths", size.prompt + size.paths * 35

    def run():
        requests = (request(size, vocab, rng) for _ in range(records))
        tables = engine.score_many((prompt, paths, [answer]) for prompt, paths, answer in requests)
        assert [table.shape for table in tables] == [(size.paths, 1)] * records

    timed(
        f"Engine.score, growing {grown}",
        f"{name}: {tokens:,} tokens",
        run,
        rounds=1 if records > 1 else 2,
    )


def test_what_a_probe_adds(benchmark, rows, loaded):
    plain = Scorer(*loaded)
    settings, size = plain.score("Q", ["A: 1"]).settings, loaded[0].config.hidden_size
    fitted = Fitted([2], np.full((size, 2), 1e-4, np.float32), 0.0, np.zeros(0, int), settings, {})
    scorers = {"without a probe": plain, "with one": Scorer(*loaded, probe=Probe._of(fitted))}
    questions, work = [question for question, _ in problems(8)], "ask_many, 8 questions x 4 paths"

    def take_turns():
        for name, scorer in scorers.items():
            start = time.perf_counter()
            estimates = list(scorer.ask_many(questions, n_paths=4, max_new_tokens=48, seed=0))
            rows.append(Row(work, name, time.perf_counter() - start))
            assert ("probe" in estimates[0].measures) == (scorer is not plain)

    benchmark.pedantic(take_turns, rounds=12)
