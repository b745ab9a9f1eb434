"""Every executor answers every request as plain forward passes do, for every family."""

import functools
import random
import warnings

import pytest
import torch
from transformers.models.falcon import modeling_falcon

from pyuqfast.engine.ensemble import EnsembleExecutor
from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.requests import (
    PathStart,
    Pause,
    Query,
    Resume,
    SampleRequest,
    ScoreRequest,
    TokenStatsRequest,
    UseMember,
)
from pyuqfast.options import Batching, Sampling
from tests.models import CONFIGS, ids, plain_logprobs, plain_score, tiny

# Every other family must get the shared backend.
CACHED = {"bloom", "falcon_alibi", "gpt_neo", "llama4_text", "mamba", "phi3_longrope"}
HYBRIDS = {"granitemoehybrid", "lfm2", "qwen3_5_text", "qwen3_next"}  # only our decoder shares
if not hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):  # as in transformers 5.17
    CACHED.add("falcon")
FAMILIES = sorted(CONFIGS.keys() - {"llama_dynamic"})  # whose plain passes depend on earlier ones

(PREFIX,) = ids(9)
# Empty, inside and beyond a window of 4, on both sides of longrope's 16, and longer than a tile.
PATHS = ids(0, 3, 5, 11, 41, seed=1)
pytestmark = pytest.mark.filterwarnings("ignore:.*RoPE changes")
ANSWERS = ids(1, 3, seed=2)
EVEN = bytes(token % 2 == 0 for token in range(257))


class Case:
    def __init__(self, route, family):
        self.model, self.route, self.family = tiny(family, "eager"), route, family
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*plain backend")
            model = self.model.cuda() if route == "cuda" else self.model
            batching = Batching(backend=route if route in ("cached", "plain") else "auto")
            self.local = LocalExecutor(model, batching, "torch" if route == "torch" else None)

    def run(self, job):
        if self.route != "ensemble":
            return next(self.local.run([job]))

        def as_second_member():
            yield UseMember(1)
            return (yield from job)

        return next(EnsembleExecutor([decoy(), self.local]).run([as_second_member()]))

    def reply(self, request):
        def job():
            return (yield request)

        return self.run(job())


@functools.cache
def decoy():
    return LocalExecutor(tiny(seed=1))


CASES = [(route, family) for route in ("native", "plain") for family in FAMILIES]
CASES += [
    (route, family) for route in ("torch", "cached") for family in sorted({*FAMILIES} - CACHED)
]
CASES += [("ensemble", "llama"), ("ensemble", "mamba")]
CASES += [pytest.param(("cuda", family), marks=pytest.mark.cuda) for family in FAMILIES]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request):
    return Case(*request.param)


def test_the_expected_backend_serves_it(case):
    is_cached = case.family in CACHED or (case.family in HYBRIDS and case.route == "torch")
    best = "cached" if is_cached else "shared"
    assert case.local.backend == (case.route if case.route in ("cached", "plain") else best)
    if case.route != "plain":
        assert case.local.explain()["head"].startswith("a weight of 257 x")


def test_scores(case):
    queries = [*map(Query, ANSWERS), Query(ANSWERS[1], EVEN)]
    found = case.reply(ScoreRequest(PREFIX, PATHS, [queries] * len(PATHS)))
    for path, row in zip(PATHS, found, strict=True):
        expected = [plain_score(case.model, PREFIX + path, answer) for answer in ANSWERS]
        then = plain_logprobs(case.model, PREFIX + path + ANSWERS[1])[-1, ::2].logsumexp(0)
        assert row == pytest.approx([*expected, expected[1] + then.item()], abs=1e-4)


def test_token_statistics(case):
    found = case.reply(TokenStatsRequest(PREFIX, PATHS[:3], PATHS[2:]))
    for context, path, readings in zip(PATHS[:3], PATHS[2:], found, strict=True):
        rows = plain_logprobs(case.model, PREFIX + context + path)[-len(path) - 1 : -1]
        logprobs, entropies, likeliest, _ = zip(*readings, strict=True)
        assert logprobs == pytest.approx(rows[range(len(path)), path].tolist(), abs=1e-4)
        assert entropies == pytest.approx((-rows.exp() * rows).sum(-1).tolist(), abs=1e-4)
        assert list(likeliest) == rows.argmax(-1).tolist()


def test_each_draw_is_the_token_at_its_streams_quantile(case):
    starts = [PathStart("a"), PathStart("b", PATHS[1], draws_used=2)]
    sampling = Sampling(n_paths=2, max_new_tokens=9, temperature=0.7, seed=0)
    paths = case.reply(SampleRequest(PREFIX, starts, 9, sampling, frozenset()))
    for start, path in zip(starts, paths, strict=True):
        stream = random.Random(start.seed)
        quantiles = [stream.random() for _ in range(start.draws_used + 9)][-9:]
        for n, (token, quantile) in enumerate(zip(path, quantiles, strict=True)):
            row = plain_logprobs(case.model, [*PREFIX, *start.stem, *path[:n]])[-1]
            edges = torch.cat([torch.zeros(1), (row / 0.7).softmax(-1).cumsum(0)])
            assert edges[token] - 1e-4 <= quantile <= edges[token + 1] + 1e-4


def test_a_job_sees_the_paths_that_pause_and_can_end_them(case):
    starts, sampling = (
        [*map(PathStart, "abc")],
        Sampling(n_paths=3, max_new_tokens=6, temperature=1.0, seed=0),
    )
    free = case.reply(SampleRequest(PREFIX, starts, 6, sampling, frozenset()))

    def end_one_token_after_an_even_one():
        seen = set()
        reply = yield SampleRequest(PREFIX, starts, 6, sampling, frozenset(), pause_after=EVEN)
        while isinstance(reply, Pause):
            paused = set(reply.drawn)
            reply = yield Resume(end=[*paused & seen], watch=[*paused - seen])
            seen |= paused
        return reply

    ends = [next((n + 2 for n, token in enumerate(p) if EVEN[token]), 6) for p in free]
    expected = [path[:end] for path, end in zip(free, ends, strict=True)]
    assert case.run(end_one_token_after_an_even_one()) == expected
