import math
from collections import Counter

import pytest

from pyuqfast import Engine
from pyuqfast.engine.kernels import sampler
from tests.engine.local.draws import DrawContract, drawer
from tests.models import ids, plain_logprobs, tiny

(PREFIX,) = ids(9)


@pytest.mark.isa
class TestDraw(DrawContract):
    @pytest.fixture(params=["native", "torch", pytest.param("cuda", marks=pytest.mark.cuda)])
    def draw(self, request):
        function = sampler.draw_in_torch if request.param == "torch" else sampler.draw_natively
        return drawer(function, "cuda" if request.param == "cuda" else "cpu")


def test_tokens_follow_the_models_distribution(make_engine):
    model = tiny()
    paths = make_engine(model).sample(PREFIX, n_paths=4000, max_new_tokens=1, seed=0)
    counts = Counter(token for (token,) in paths)
    expected = 4000 * (plain_logprobs(model, PREFIX)[-1] / 0.7).softmax(-1)
    chi_square = sum((counts[token] - e) ** 2 / e for token, e in enumerate(expected.tolist()))
    assert chi_square < 256 + 5 * math.sqrt(2 * 256)


def test_a_path_depends_on_the_seed_and_its_number_alone(make_engine):
    engine = make_engine(tiny())
    eight, three = (engine.sample(PREFIX, n_paths=n, max_new_tokens=6, seed=1) for n in (8, 3))
    assert eight[:3] == three
    assert len(set(map(tuple, eight))) == 8
    others = [engine.sample(PREFIX, n_paths=3, max_new_tokens=6, seed=s) for s in (2, None, None)]
    assert len({str(paths) for paths in [three, *others]}) == 4


def test_a_path_ends_with_its_stop_token(make_engine):
    engine = make_engine(tiny(eos_token_id=list(range(2, 60))))
    free = engine.sample(PREFIX, max_new_tokens=12, stop_token_ids=(), seed=0)
    assert {len(path) for path in free} == {12}
    for given, stops in (None, range(2, 60)), (range(200, 257), range(200, 257)):
        ends = [next((i + 1 for i, t in enumerate(p) if t in stops), 12) for p in free]
        expected = [path[:end] for path, end in zip(free, ends, strict=True)]
        assert engine.sample(PREFIX, max_new_tokens=12, stop_token_ids=given, seed=0) == expected


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e.score([], [[]], [[1]]), ValueError, "prefix is empty"),
        (lambda e: e.score([1], [], [[1]]), ValueError, "no paths"),
        (lambda e: e.score([1], [[]], []), ValueError, "no answers"),
        (lambda e: e.score([1], [[]], [[]]), ValueError, "answer is empty"),
        (lambda e: e.score([1], [[], [257]], [[1]]), ValueError, r"paths\[1\] holds token id 257"),
        (lambda e: e.score([-1], [[]], [[1]]), ValueError, "token id -1"),
        (lambda e: e.score([1], [1, 2], [[1]]), TypeError, "flat list of integer"),
        (lambda e: e.score("text", [[]], [[1]]), TypeError, "flat list of integer"),
        (lambda e: e.score([1] * 512, [[]], [[1]]), ValueError, "513 tokens .* context is 512"),
        (lambda e: e.score_many([([1], [[]], [[1]]), ([], [], [])]), ValueError, "request 1: "),
        (lambda e: e.sample([1] * 500), ValueError, "context is 512"),
        (lambda e: e.sample([1], temperature=-1), ValueError, "temperature must be 0 or positive"),
        (lambda e: e.sample([1], top_p=0), ValueError, "top_p"),
        (lambda e: e.sample([1], n_paths=0), ValueError, "n_paths must be at least 1"),
        (lambda e: e.sample([1], n_paths=10**9), ValueError, "n_paths must be at most"),
        (lambda e: e.sample([1], seed="a"), TypeError, "seed must be a valid integer"),
        (lambda e: e.sample([1], stop_token_ids=[999]), ValueError, "token id 999"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(Engine(tiny()))


def test_nan_logits_are_an_error_and_not_a_result(make_engine):
    model = tiny()
    engine = make_engine(model)
    model.lm_head.weight.data[7] = math.nan
    for call in lambda: engine.sample(PREFIX), lambda: engine.score(PREFIX, [[]], [[3]]):
        with pytest.raises(ValueError, match="NaN"):
            call()
