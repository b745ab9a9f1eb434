"""The ops' contract, as one table of cases for the CPU, the simulator, the GPU and `reference`.

A subclass provides the `device` fixture, and may provide another `impl`.
"""

import math

import pytest
import torch
from torch.testing import assert_close

from pyuqfast import ops

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
INF, NAN = math.inf, math.nan
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])


def peaked(*shape, dtype=torch.float32, device="cpu", seed=0):
    """Logits as a model gives them, and random targets. Flat logits would hide most faults."""
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(shape, generator=generator)
    favourite = torch.randint(shape[-1], (*shape[:-1], 1), generator=generator)
    logits.scatter_add_(-1, favourite, 20 * torch.rand(favourite.shape, generator=generator))
    targets = torch.randint(shape[-1], shape[:-1], generator=generator)
    return logits.to(device, dtype), targets.to(device)


def exact_logprobs(logits, targets, temperature=1.0):
    logprobs = (logits.cpu().double() / temperature).log_softmax(-1)
    index = targets.cpu().long()
    index = index if index.dim() == logprobs.dim() else index[..., None]
    picked = logprobs.gather(-1, index.clamp(min=0)).masked_fill(index == -100, 0)
    return picked.reshape(targets.shape)


def assert_within_bound(found, expected, tokens=1):
    assert found.dtype == torch.float32
    expected = torch.as_tensor(expected, dtype=torch.float64)
    assert_close(found.cpu().double(), expected, atol=2e-5 * tokens, rtol=2e-6, equal_nan=True)


def assert_relatively_close(found, expected):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    assert_close(found.cpu().double(), expected, atol=0, rtol=1e-3)


def assert_all_ops_match_float64(impl, logits, targets, temperature=1.0):
    expected = exact_logprobs(logits, targets, temperature)
    assert_within_bound(impl.token_logprobs(logits, targets, temperature), expected)
    stats = impl.token_stats(logits, targets, temperature)
    scaled = logits.cpu().double() / temperature
    assert_within_bound(stats.logprob, expected)
    assert_within_bound(stats.entropy, torch.special.entr(scaled.softmax(-1)).sum(-1))
    assert_within_bound(stats.logsumexp, scaled.logsumexp(-1))
    assert torch.equal(stats.argmax.cpu(), scaled.argmax(-1))


class Contract:
    @pytest.fixture
    def impl(self):
        return ops

    @every_dtype
    @pytest.mark.parametrize(
        "vocab",
        [
            1,
            7,  # less than a vector
            512,  # exactly a CPU tile
            513,
            4096,  # exactly a GPU slice of 16-bit logits
            4099,
            50257,  # GPT-2: every row is aligned differently
        ],
    )
    def test_results_match_float64(self, impl, device, dtype, vocab):
        assert_all_ops_match_float64(impl, *peaked(3, vocab, dtype=dtype, device=device))

    @every_dtype
    def test_the_first_and_last_logits_of_a_row_count(self, impl, device, dtype):
        logits, targets = peaked(3, 4099, dtype=dtype, device=device)
        logits[:, [0, -1]] = 25
        assert_all_ops_match_float64(impl, logits, targets)

    def test_the_largest_real_vocabulary_matches_float64(self, impl, device):
        logits, targets = peaked(1, 262144, dtype=torch.bfloat16, device=device)
        assert_all_ops_match_float64(impl, logits, targets)

    @pytest.mark.parametrize("temperature", [0.01, 0.7, 30.0])
    def test_temperature_divides_the_logits(self, impl, device, temperature):
        assert_all_ops_match_float64(impl, *peaked(3, 5000, device=device), temperature)

    @pytest.mark.parametrize("order", [1, -1], ids=["rising", "falling"])
    def test_sorted_rows_match_float64(self, impl, device, order):
        logits = order * torch.linspace(-30, 30, 9000, device=device)
        assert_all_ops_match_float64(impl, logits, torch.tensor([0, 4500, 8999], device=device))

    def test_a_long_faint_tail_is_not_lost_beside_a_tie(self, impl, device):
        logits = torch.full((100_000,), -17.5, device=device)
        logits[[5, 70_000]] = 0
        assert_all_ops_match_float64(impl, logits, torch.tensor(5, device=device))

    def test_zeros_of_every_small_size_give_minus_log_v(self, impl, device):
        for vocab in [*range(1, 131), 257]:
            logits = torch.zeros(vocab, dtype=DTYPES[vocab % 3], device=device)
            found = impl.token_logprobs(logits, torch.tensor(vocab - 1, device=device))
            assert_within_bound(found, -math.log(vocab))

    @every_dtype
    @pytest.mark.parametrize("place", [0, 24576, 49151])
    def test_one_finite_logit_takes_everything(self, impl, device, dtype, place):
        logits = torch.full((49152,), -INF, dtype=dtype, device=device)
        logits[place] = -3
        stats = impl.token_stats(logits, torch.tensor([place, 7], device=device))
        assert stats.logprob.tolist() == [0, -INF]
        assert (stats.entropy.item(), stats.argmax.item(), stats.logsumexp.item()) == (0, place, -3)

    @every_dtype
    @pytest.mark.parametrize("place", [0, 700, 4998])
    def test_an_undefined_row_gives_nan_and_touches_no_other(self, impl, device, dtype, place):
        logits, targets = peaked(6, 4999, dtype=dtype, device=device)
        logits[[1, 5]] = -INF
        logits[2:, place] = torch.tensor([NAN, INF, -NAN, NAN], dtype=dtype, device=device)
        stats = impl.token_stats(logits, targets)
        for values in impl.token_logprobs(logits, targets), stats.entropy, stats.logsumexp:
            assert values.isnan().tolist() == [False] + [True] * 5
        assert stats.argmax[1:].tolist() == [-1] * 5
        assert_within_bound(stats.logprob[0], exact_logprobs(logits[0], targets[0]))

    @every_dtype
    def test_a_row_is_the_same_to_the_bit_at_every_alignment(self, impl, device, dtype):
        row, target = peaked(4500, dtype=dtype, device=device)
        expected = impl.token_stats(row, target)
        for offset in range(1, 8):
            storage = torch.full((4520,), NAN, dtype=dtype, device=device)
            found = impl.token_stats(storage[offset : offset + 4500].copy_(row), target)
            self.assert_same(tuple(found), tuple(expected))

    def test_misaligned_bfloat16_zeros(self, impl, device):
        logits = torch.zeros(3 * 50257 + 1, dtype=torch.bfloat16, device=device)[1:].view(3, -1)
        found = impl.token_logprobs(logits, torch.tensor([0, 9, 50256], device=device))
        assert_within_bound(found, [-10.824905] * 3)

    def test_columns_beyond_a_row_are_not_read(self, impl, device):
        wide = torch.zeros(4, 264, device=device)
        wide[:, 257:] = 1e4
        found = impl.token_logprobs(wide[:, :257], torch.tensor([0, 1, 2, 256], device=device))
        assert_within_bound(found, [-5.549076] * 4)

    @every_dtype
    @pytest.mark.parametrize(
        "view",
        [
            lambda x: x[:, :-1],
            lambda x: x.transpose(0, 1),
            lambda x: x[..., ::2],
            lambda x: x.transpose(1, 2)[:, :2],
            lambda x: x[:1].expand(2, -1, -1),
        ],
        ids=["shifted", "transposed", "every-other", "columns", "expanded"],
    )
    def test_any_strides_work(self, impl, device, dtype, view):
        logits = view(peaked(2, 3, 1100, dtype=dtype, device=device)[0])
        targets = peaked(*logits.shape, device=device)[1]
        assert_all_ops_match_float64(impl, logits, targets.T.contiguous().T.int())

    def test_offsets_are_64_bit(self, impl, device):
        compact, targets = peaked(2, 300, dtype=torch.bfloat16, device=device)
        stride = 2**31 + 8  # the memory between the rows is never touched, so it costs nothing
        storage = torch.empty(stride + 300, dtype=torch.bfloat16, device=device)
        logits = storage.as_strided((2, 300), (stride, 1)).copy_(compact)
        assert_within_bound(impl.token_logprobs(logits, targets), exact_logprobs(compact, targets))

    def test_a_row_takes_several_targets(self, impl, device):
        logits = peaked(2, 3, 700, device=device)[0]
        targets = peaked(2, 3, 5, 700, device=device)[1]
        targets[0, 1], targets[1, 2, :2] = -100, -100
        assert_all_ops_match_float64(impl, logits, targets)

    def test_an_ignored_target_gives_zero_even_on_an_undefined_row(self, impl, device):
        logits = torch.zeros(3, 4, device=device)
        logits[2] = NAN
        found = impl.token_logprobs(logits, torch.tensor([-100, 1, -100], device=device))
        assert_within_bound(found, [0, -1.386294, 0])
        found = impl.token_logprobs(logits, torch.tensor([2, 1, 2], device=device), ignore_index=2)
        assert_within_bound(found, [0, -1.386294, 0])

    @every_dtype
    @pytest.mark.parametrize("gap", [8, 20, 60])
    def test_near_certainty_is_relatively_precise(self, impl, device, dtype, gap):
        pair = torch.tensor([20, 20 - gap], dtype=dtype, device=device)
        found = impl.token_logprobs(pair, torch.tensor(0, device=device))
        assert_relatively_close(found, -math.log1p(math.exp(-gap)))
        row = torch.zeros(9000, dtype=dtype, device=device)
        row[5000] = gap + 10
        found = impl.token_logprobs(row, torch.tensor(5000, device=device))
        assert_relatively_close(found, -math.log1p(8999 * math.exp(-gap - 10)))

    def test_large_logits_do_not_cancel(self, impl, device):
        logits = torch.tensor([[1e4, 1e4], [-3e38, -3e38]], device=device)
        found = impl.token_logprobs(logits, torch.tensor([0, 1], device=device))
        assert_within_bound(found, [-math.log(2)] * 2)

    def test_a_row_does_not_depend_on_its_batch(self, impl, device):
        logits, targets = peaked(9, 4501, dtype=torch.bfloat16, device=device)
        alone = [impl.token_logprobs(x.clone(), t) for x, t in zip(logits, targets, strict=True)]
        self.assert_same(torch.stack(alone), impl.token_logprobs(logits, targets))

    @pytest.mark.parametrize("shape", [(0,), (2, 0, 3), (0, 2, 3), (2, 3, 0)])
    def test_empty_batches_work(self, impl, device, shape):
        logits, targets = peaked(*shape, 9, device=device)
        assert impl.token_logprobs(logits, targets).shape == shape
        assert impl.token_stats(logits, targets).entropy.shape == shape
        if len(shape) == 3:
            paths, ensemble = impl.ensemble_logprobs(logits, targets)
            assert_within_bound(paths, torch.full(shape[:2], -INF))
            assert_within_bound(ensemble, torch.full(shape[:1], -INF))

    def test_statistics_need_no_targets(self, impl, device):
        logits = peaked(40, 90, device=device)[0]
        assert_all_ops_match_float64(impl, logits, logits.new_empty(40, 0, dtype=torch.int64))

    @every_dtype
    @pytest.mark.parametrize(
        "shape",
        [(1, 1, 50), (2, 5, 3, 4200), (70, 3, 20)],  # the last: more paths than a warp has lanes
        ids=str,
    )
    def test_an_ensemble_sums_tokens_and_averages_paths(self, impl, device, dtype, shape):
        logits, targets = peaked(*shape, dtype=dtype, device=device)
        targets[..., 1:2, 1:] = -100
        expected = exact_logprobs(logits, targets).sum(-1)
        paths, ensemble = impl.ensemble_logprobs(logits, targets)
        assert_within_bound(paths, expected, tokens=shape[-2])
        assert_within_bound(ensemble, expected.exp().mean(-1).log(), tokens=shape[-2])

    def test_padding_is_left_out_of_the_mean_but_an_impossible_path_is_not(self, impl, device):
        logits = torch.tensor([[[0, 0]], [[NAN, NAN]], [[-INF, 0]]], device=device)
        found = impl.ensemble_logprobs(logits, torch.tensor([[0], [-100], [0]], device=device))
        assert_within_bound(found.paths, [math.log(0.5), -INF, -INF])
        assert_within_bound(found.ensemble, math.log(0.25))

    def test_an_undefined_path_spoils_its_own_ensemble_only(self, impl, device):
        logits = torch.zeros(2, 2, 1, 4, device=device)
        logits[0, 1, 0, 3] = NAN
        found = impl.ensemble_logprobs(logits, torch.zeros(2, 2, 1, device=device).long())
        assert_within_bound(found.ensemble, [NAN, -math.log(4)])

    def test_an_ensemble_stays_in_log_space_at_both_ends(self, impl, device):
        targets = torch.zeros(2, 1, device=device).long()
        faint = torch.tensor([[[-200.0, 0]], [[-201.0, 0]]], device=device)
        assert_within_bound(impl.ensemble_logprobs(faint, targets).ensemble, -200.379885)
        sure = torch.tensor([[[40.0, 0]], [[41.0, 0]]], device=device)
        expected = -(math.exp(-40) + math.exp(-41)) / 2
        assert_relatively_close(impl.ensemble_logprobs(sure, targets).ensemble, expected)

    @every_dtype
    def test_ragged_paths_share_rows(self, impl, device, dtype):
        logits = peaked(4, 4200, dtype=dtype, device=device)[0]
        rows, targets = peaked(45, 4, device=device)[1], peaked(45, 4200, device=device)[1]
        offsets = [0, 1, 4, 5, 45]
        found = impl.ragged_logprobs(logits, rows, targets, torch.tensor(offsets, device=device))
        parts = exact_logprobs(logits[rows], targets).tensor_split(offsets[1:-1])
        assert_within_bound(found, [part.sum() for part in parts], tokens=40)

    def assert_same(self, found, expected):
        assert_close(found, expected, atol=0, rtol=0)


class RaisesOnBadTargets:
    @pytest.mark.parametrize("target", [257, -1, 2**40])
    @pytest.mark.parametrize("op", ["token_logprobs", "token_stats", "ensemble_logprobs"])
    def test_a_target_out_of_range_raises(self, impl, op, target):
        with pytest.raises(ValueError, match=f"target {target} is out of range .* 257"):
            getattr(impl, op)(torch.zeros(1, 2, 257), torch.tensor([[0, target]]))


class GivesNanOnBadTargets:
    def test_a_target_out_of_range_gives_nan(self, impl, device):
        logits = torch.zeros(4, 1, 257, device=device)
        targets = torch.tensor([[257], [-1], [2**40], [3]], device=device)
        expected = [NAN, NAN, NAN, -math.log(257)]
        assert_within_bound(impl.token_logprobs(logits, targets)[:, 0], expected)
        assert_within_bound(impl.ensemble_logprobs(logits, targets).paths, expected)
