"""Four layers of real models against plain passes. With no GPU they are far narrower."""

import pytest
import torch

from benchmarks import shapes
from tests.engine.gpu.stand_ins import DEVICE, ON_GPU, triton_engine, use_graphs
from tests.models import ids, plain_logprobs

NARROW = {"vocab_size": 257, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
NARROW |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "moe_intermediate_size": 32}
NARROW |= {"num_experts": 4, "num_experts_per_tok": 2}
PROMPT, STEPS = (2000, 200) if ON_GPU else (140, 6)


@pytest.mark.long
@pytest.mark.parametrize("name", shapes.ON_A_GPU)
def test_a_long_prompt_and_many_steps_are_as_exact_as_plain_passes(name, monkeypatch):
    changes = {} if ON_GPU else NARROW | {"num_hidden_layers": 4 if "hybrid" in name else 1}
    model, plain = shapes.four_layers(name, DEVICE, **changes)
    replays, (prompt,) = use_graphs(monkeypatch), ids(PROMPT)
    engine = triton_engine(model, draft_rows=0)
    how = {"max_new_tokens": STEPS, "stop_token_ids": ()}
    (greedy,) = engine.sample(prompt, n_paths=1, temperature=0, **how)
    paths = engine.sample(prompt, n_paths=4, temperature=1, seed=0, **how)
    answers = [[token] for token in range(3, 67)]
    found = engine.score(prompt, paths, answers).double()
    parts = engine._executor.explain()
    assert (parts["decoder"], parts["graphs"], bool(replays)) == (
        "ours, in Triton",
        "CUDA graphs",
        True,
    )

    def after_the_paths(model):
        return torch.stack([plain_logprobs(model, prompt + path)[-1, 3:67] for path in paths])

    rounded = after_the_paths(plain)
    exact = after_the_paths(plain := plain.float())
    usual_error = (rounded - exact).abs().mean()
    assert (found - exact).abs().mean() <= 3 * usual_error
    rows = plain_logprobs(plain, prompt + greedy)[PROMPT - 1 : -1]
    assert (rows.amax(-1) - rows[range(STEPS), greedy]).mean() <= 3 * usual_error
