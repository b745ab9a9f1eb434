"""Whatever a user has done to a model, it gives what its own forward pass gives."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from pyuqfast import Engine
from tests.engine.local.test_conformance import ANSWERS, PATHS, PREFIX
from tests.models import SMOL, plain_table, tiny


def assert_matches_plain_passes(engine, model, atol=1e-4):
    expected = plain_table(model, PREFIX, PATHS, ANSWERS)
    assert_close(engine.score(PREFIX, PATHS, ANSWERS), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "mistral"])
def test_a_model_on_its_default_attention_gives_its_own_scores(make_engine, name):
    model = tiny(name)
    assert_matches_plain_passes(make_engine(model, backend="shared"), model)


def test_dynamic_rope_gives_what_a_fresh_model_gives_whatever_came_before(make_engine):
    model = tiny("llama_dynamic")
    engine = make_engine(model)
    expected = [plain_table(copy.deepcopy(model), PREFIX, [path], ANSWERS[:1]) for path in PATHS]
    for _ in range(2):
        found = engine.score(PREFIX, PATHS, ANSWERS[:1])
        assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.isa
@pytest.mark.parametrize(
    ("dtype", "atol"), [(torch.bfloat16, 0.3), (torch.float16, 0.05), (torch.float64, 1e-4)]
)
def test_other_dtypes_stay_within_their_noise(make_engine, dtype, atol):
    model = tiny().to(dtype)
    assert_matches_plain_passes(make_engine(model, backend="shared"), model, atol)


@pytest.mark.parametrize(
    "changes",
    [{"attention_bias": True, "mlp_bias": True}, {"hidden_act": "gelu"}, {"head_dim": 6}],
    ids=str,
)
def test_variants_of_the_native_layers_match(make_engine, changes):
    model = tiny(**changes)
    assert_matches_plain_passes(make_engine(model, backend="shared"), model)


def test_a_fallback_says_so_once_and_can_be_forbidden():
    model = tiny("falcon_alibi")
    model.transformer.h[0].mlp.register_forward_hook(lambda _, inputs, out: out.cumsum(1))
    with pytest.warns(UserWarning, match="ALiBi.*cached.*plain backend") as warnings:
        engine = Engine(model)
        engine.score(PREFIX, PATHS, ANSWERS)
    assert (engine.backend, len(warnings)) == ("plain", 1)
    with pytest.raises(ValueError, match="cannot use the cached backend"):
        Engine(model, backend="cached")
    with pytest.raises(ValueError, match="cannot use the shared backend"):
        Engine(tiny("falcon_alibi"), backend="shared")


def test_mixing_of_tokens_outside_attention_is_found_by_trial():
    model = tiny()
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, out: out.cumsum(1))
    with pytest.warns(UserWarning, match="did not match a plain forward pass"):
        engine = Engine(model)
    assert_matches_plain_passes(engine, model)


def test_a_model_that_accelerate_offloads_is_right():
    accelerate = pytest.importorskip("accelerate")
    engine = Engine(accelerate.cpu_offload(tiny(), execution_device="cpu"))
    assert engine.backend == "cached"
    assert_matches_plain_passes(engine, tiny())


def test_an_unknown_attention_keyword_is_not_ignored():
    model = tiny()
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, arguments, keywords: (arguments, keywords | {"novelty": 1}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="`novelty`"):
        Engine(model, backend="shared")


def test_the_model_is_left_as_it_was_found(make_engine):
    model = tiny("gpt2").train()
    engine = make_engine(model)
    fields = [dict(vars(part)) for part in (model.config, *model.modules())]
    state = torch.get_rng_state()
    found = engine.score(PREFIX, PATHS, ANSWERS)
    engine.sample(PREFIX, max_new_tokens=3)
    assert [vars(part) for part in (model.config, *model.modules())] == fields
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(found, plain_table(model.eval(), PREFIX, PATHS, ANSWERS), atol=1e-4, rtol=0)


def test_the_users_hooks_still_act(make_engine):
    model = tiny()
    engine = make_engine(model)
    layer = model.model.layers[0]
    for module in layer.mlp.up_proj, layer.self_attn.k_proj, layer.input_layernorm:
        module.register_forward_hook(lambda _, inputs, output: 2 * output)
    assert_matches_plain_passes(engine, model)


@pytest.mark.parametrize("place", ["", "lm_head"])
def test_a_hook_that_changes_the_logits_still_acts(make_engine, place):
    model = tiny()
    engine = make_engine(model)
    engine.score(PREFIX, PATHS, ANSWERS)
    model.get_submodule(place).register_forward_hook(
        lambda _, inputs, output: getattr(output, "logits", output).mul_(2) is None or None
    )
    assert_matches_plain_passes(engine, model)


def test_a_cap_that_the_head_does_not_describe_is_found(make_engine):
    class Capped(transformers.LlamaForCausalLM):
        def forward(self, logits_to_keep=0, **inputs):
            output = super().forward(logits_to_keep=logits_to_keep, **inputs)
            output.logits = 100 * (output.logits / 100).tanh()  # too gentle for a trial run to show
            return output

    model = Capped(tiny().config).eval()
    engine = make_engine(model, backend="shared")
    assert engine._executor.explain()["head"].startswith("the model's own")
    assert_matches_plain_passes(engine, model)


def test_a_layer_whose_numbers_differ_from_the_kernels_keeps_its_own_code(monkeypatch):
    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    model = tiny()
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", clamped)
    engine = Engine(model)
    assert (
        "LlamaMLP runs code that is not transformers' own" in engine._executor.explain()["decoder"]
    )
    assert_matches_plain_passes(engine, model)


def test_the_callers_autocast_does_not_reach_the_model():
    model = tiny()
    with torch.autocast("cpu"):
        found = Engine(model, backend="shared").score(PREFIX, PATHS, ANSWERS)
    assert_close(found, plain_table(model, PREFIX, PATHS, ANSWERS), atol=1e-4, rtol=0)


def test_models_that_do_not_predict_next_tokens_are_refused():
    size = {"d_model": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1, "vocab_size": 9}
    with pytest.raises(ValueError, match="encoder-decoder"):
        Engine(transformers.T5ForConditionalGeneration(transformers.T5Config(**size)))
    with pytest.raises(ValueError, match="AutoModelForCausalLM"):
        Engine(tiny().model)
    with pytest.raises(TypeError, match="transformers model"):
        Engine("gpt2")


@pytest.mark.hub
def test_a_real_model_matches_plain_passes():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    assert_matches_plain_passes(Engine(model, backend="shared"), model, atol=3e-4)
    assert Engine(model.bfloat16()).backend == "shared"
