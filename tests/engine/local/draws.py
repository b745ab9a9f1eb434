"""What every kernel for the draw must do. A subclass provides the `draw` fixture."""

import math

import pytest
import torch

from tests.ops.contract import every_dtype, peaked

LAST = 1 - 2**-53


def drawer(function, device):
    def draw(row, uniforms, temperature=1.0, top_p=1.0, top_k=0):
        uniforms = torch.as_tensor(uniforms, dtype=torch.float64, device=device)
        rows = torch.ones(len(uniforms), dtype=torch.int64, device=device)
        logits = torch.stack([torch.zeros_like(row), row]).to(device)
        return function(logits, rows, uniforms, temperature, top_p, top_k).cpu()

    return draw


class DrawContract:
    DRAWS = 201

    def assert_inverts(self, draw, row, temperature, top_p, top_k):
        weights, (ranked, order) = (row.double() / temperature).softmax(-1), (-row.double()).sort()
        above = torch.searchsorted(ranked, -row.double())  # how many tokens are likelier
        if top_k:
            weights[above >= top_k] = 0
        mass_above = torch.nn.functional.pad(weights[order].cumsum(0), (1, 0))[above]
        weights[mass_above >= top_p * weights.sum()] = 0
        running = weights.cumsum(0) / weights.sum()
        uniforms = torch.linspace(0, LAST, self.DRAWS, dtype=torch.float64)
        tokens = draw(row, uniforms, temperature, top_p, top_k)
        assert ((tokens >= 0) & (tokens < len(row))).all()
        assert (weights[tokens] > 0).all()
        assert (running[tokens] >= uniforms - 1e-5).all()
        assert (running[tokens] - weights[tokens] / weights.sum() <= uniforms + 1e-5).all()

    @every_dtype
    @pytest.mark.parametrize(
        ("temperature", "top_p", "top_k"),
        [(1, 1, 0), (3, 1, 0), (3, 0.8, 0), (0.5, 0.3, 0), (3, 1, 7), (3, 0.8, 40), (9, 1, 9999)],
    )
    def test_a_draw_is_the_token_at_its_quantile(self, draw, dtype, temperature, top_p, top_k):
        self.assert_inverts(draw, peaked(3001, dtype=dtype)[0], temperature, top_p, top_k)

    @pytest.mark.parametrize(("top_p", "top_k"), [(1, 0), (0.8, 900)])
    def test_a_row_that_several_blocks_share(self, draw, top_p, top_k):
        row = peaked(2 * 4096 + 77, dtype=torch.bfloat16)[0]
        row[-1] = row.max() + 1
        self.assert_inverts(draw, row, 3, top_p, top_k)

    @every_dtype
    @pytest.mark.parametrize("vocab", [1, 2, 33, 1025])
    def test_odd_vocabularies_of_tied_negative_and_barred_logits(self, draw, dtype, vocab):
        torch.manual_seed(vocab)
        row = (torch.randint(-9, 2, [vocab]) * 0.37).to(dtype)
        row[1::3] = -math.inf
        self.assert_inverts(draw, row, 2, 0.6, vocab // 2)

    def test_extreme_rows(self, draw):
        row = torch.tensor([-math.inf, 1, 5, 5, -math.inf])
        assert draw(row, [0, LAST]).tolist() == [1, 3]
        assert draw(row, [0.9], temperature=0).tolist() == [2]
        assert draw(row, [0, 0.9], top_p=1e-9).tolist() == [2, 3]
        assert draw(row, [0, 0.9], top_k=1).tolist() == [2, 3]
        assert draw(row, [0, LAST], top_k=5).tolist() == [1, 3]
        assert draw(torch.tensor([-0.0, 0.0, -1]), [0, LAST], top_k=1).tolist() == [0, 1]
        for undefined in [1, math.nan], [1, math.inf], [-math.inf, -math.inf]:
            assert draw(torch.tensor(undefined), [0.5]).tolist() == [-1]
