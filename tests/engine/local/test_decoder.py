"""Our decoder on a CPU: it gives the model's own numbers, and steps aside where it would not."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from transformers import LlamaModel
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.llama import modeling_llama

from pyuqfast import _C, Engine, Scorer
from pyuqfast.engine.models import compact, identity, loading
from pyuqfast.engine.models.decoder import families as decoder_families
from pyuqfast.engine.models.decoder.adapter import read_spec
from pyuqfast.engine.models.decoder.merging import merge_in_place
from pyuqfast.engine.models.info import ModelInfo
from tests.families.shrink import build
from tests.models import brief_writer, ids, plain_table, tiny, tiny_tokenizer
from tests.ops.contract import every_dtype

BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
# A tiny model of each, and the changes that bring out what is particular to it.
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
    "mistral": ("mistral", {}),
    "ministral": ("mistral", {"model_type": "ministral", "head_dim": 8, **BOTH_KINDS}),
    "qwen2": ("qwen2_swa", {}),
    "qwen3": ("qwen3", {}),
    "smollm3": ("llama", {"model_type": "smollm3", "no_rope_layers": [1, 0]}),
    "gemma": ("llama", {"model_type": "gemma", "hidden_act": "gelu_pytorch_tanh"}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", BOTH_KINDS),  # the two kinds differ in their rotation too
    "phi3": ("phi3_swa", {"partial_rotary_factor": 0.5}),
    "granite": ("granite", {"residual_multiplier": 0.6, "embedding_multiplier": 3.0}),
}
MIXTURES = {
    "qwen3_moe": ("qwen3_moe", {}),
    "mixtral": ("mistral", {"model_type": "mixtral", "num_local_experts": 4}),
    "qwen2_moe": ("qwen3_moe", {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 24}),
    "granitemoe": ("granite", {"model_type": "granitemoe", "num_local_experts": 5}),
    "granitemoeshared": (
        "granite",
        {"model_type": "granitemoeshared", "shared_intermediate_size": 24},
    ),
}
GEMMA_4 = {"use_double_wide_mlp": True, "final_logit_softcapping": 9.0}
LARGE_GEMMA_4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LARGE_GEMMA_4 |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
GEMMAS_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GROWING = YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
GROWING |= {"mscale": 1.0, "mscale_all_dim": 1.0}
# Our GPU kernels do not run these.
ON_A_CPU = {
    "gemma4": ("gemma4_text", GEMMA_4),
    "gemma4_moe": ("gemma4_text", LARGE_GEMMA_4 | GEMMAS_EXPERTS | {"enable_moe_block": True}),
    "gemma4_unified": ("gemma4_text", LARGE_GEMMA_4 | {"model_type": "gemma4_unified_text"}),
    "gpt_oss": ("gpt_oss", {"initializer_range": 0.7}),  # so that its clamps come into play
    "ministral3": (
        "llama",
        {"model_type": "ministral3", "head_dim": 8, "rope_parameters": GROWING},
    ),
}
(PREFIX,), PATHS, ANSWERS = ids(40), ids(30, 1, 7, seed=1), ids(3)


def family(name, **changes):
    base, own = (FAMILIES | MIXTURES | ON_A_CPU)[name]
    return tiny(base, "eager", **own | changes)


def assert_is_right(engine, model, decoder):
    expected = plain_table(model, PREFIX, PATHS, ANSWERS)
    assert_close(engine.score(PREFIX, PATHS, ANSWERS), expected, atol=1e-4, rtol=0)
    assert decoder in engine._executor.explain()["decoder"]


@pytest.mark.isa
@every_dtype
@pytest.mark.parametrize("name", FAMILIES)
def test_all_the_layers_are_one_call_and_match_float64(name, dtype, monkeypatch):
    sizes = {"hidden_size": 104, "intermediate_size": 150, "head_dim": 28}
    model = family(name, initializer_range=0.05, **sizes).to(dtype)
    engine, calls, real = Engine(model), [], _C.run_layers
    monkeypatch.setattr(_C, "run_layers", lambda *a: calls.append(len(a[0])) or real(*a))
    found = engine.score(PREFIX, PATHS, ANSWERS)
    assert calls == [2]
    expected = plain_table(model.double(), PREFIX, PATHS, ANSWERS)
    assert_close(found, expected, atol=20 * torch.finfo(dtype).eps + 1e-4, rtol=0)


@pytest.mark.isa
@pytest.mark.parametrize("name", ON_A_CPU)
@pytest.mark.parametrize("length", [1, 40, 300])
def test_the_newer_families_match_plain_passes(name, length):
    engine = Engine(model := family(name))
    request = *ids(length), PATHS, ANSWERS
    assert_close(engine.score(*request), plain_table(model, *request), atol=1e-4, rtol=0)
    assert "ours" in engine._executor.explain()["decoder"]


@pytest.mark.parametrize("name", ON_A_CPU)
def test_they_run_on_it_in_bfloat16_too(name):
    engine = Engine(model := family(name, initializer_range=0.05).bfloat16())
    found = engine.score(PREFIX, PATHS, ANSWERS)
    assert "ours" in engine._executor.explain()["decoder"]
    assert_close(found, plain_table(model.float(), PREFIX, PATHS, ANSWERS), atol=0.16, rtol=0)


def test_a_model_that_is_sensitive_to_rounding_is_proven_in_float32(monkeypatch):
    def sensitive():
        model = family("gemma4", num_hidden_layers=24, layer_types=None, head_dim=64)
        for name, weight in model.named_parameters():
            weight.data *= 3 if name.endswith("k_norm.weight") else 1
        return model.bfloat16()

    twins, real = [], compact.float32_twin
    monkeypatch.setattr(compact, "float32_twin", lambda model: twins.append(1) or real(model))
    assert ("ours" in Engine(sensitive())._executor.explain()["decoder"], twins) == (True, [1])

    wrong = decoder_families.FAMILIES["gemma4_text"]._replace(norms_values=False)
    monkeypatch.setitem(decoder_families.FAMILIES, "gemma4_text", wrong)
    with pytest.warns(RuntimeWarning, match="did not match"):
        assert "ours" not in Engine(sensitive())._executor.explain().get("decoder", "")


def test_layers_that_share_their_keys_run_only_for_the_tokens_that_are_read(monkeypatch):
    engine, calls, real = Engine(family("gemma4")), [], _C.run_layers
    monkeypatch.setattr(
        _C, "run_layers", lambda *a: calls.append((len(a[0]), len(a[2]))) or real(*a)
    )
    engine.score(PREFIX, [[]], [[3]])
    assert calls == [(2, 40), (2, 1)]


def test_a_long_pass_goes_layer_by_layer_to_the_same_result():
    model, request = tiny(), (*ids(300), PATHS, ANSWERS)
    assert_close(Engine(model).score(*request), plain_table(model, *request), atol=1e-4, rtol=0)


@pytest.mark.isa
@pytest.mark.parametrize("name", MIXTURES)
def test_experts_match_plain_passes_with_many_rows_and_with_few(name):
    engine = Engine(
        model := family(name, hidden_size=64, moe_intermediate_size=96, initializer_range=0.1)
    )
    assert_is_right(engine, model, "ours")
    for count in 1, 2, 5:
        request = PREFIX[:count], [[]], [[3]]
        assert_close(engine.score(*request), plain_table(model, *request), atol=1e-4, rtol=0)


@pytest.mark.hub
@pytest.mark.long
@pytest.mark.parametrize("name", ["granite-4.0-350m", "granite-3.1-1b-a400m-instruct"])
def test_real_granites_run_on_it(name):
    model, tokenizer = loading.load(
        f"ibm-granite/{name}", "cpu", "float32", None, keeps_16_bits=False
    )
    text = "The capital of France is Paris. The capital of Spain is Madrid. " * 5
    request = (
        tokenizer.encode(text),
        [tokenizer.encode("The capital of Italy is")],
        [tokenizer.encode(" Rome")],
    )
    engine = Engine(model)
    assert_close(found := engine.score(*request), plain_table(model, *request), atol=1e-4, rtol=0)
    assert (found.exp() > 0.5, "ours" in engine._executor.explain()["decoder"]) == (True, True)


@pytest.mark.parametrize("name", ["gpt2", "olmo2"])
def test_other_models_keep_their_own_pass_with_our_attention_and_linear_layers(name, monkeypatch):
    model = tiny(name)
    engine, calls = Engine(model), []
    for kernel in "linear", "attention":
        real = getattr(_C, kernel)
        monkeypatch.setattr(_C, kernel, lambda *a, k=kernel, f=real: calls.append(k) or f(*a))
    assert_is_right(engine, model, "transformers'")
    assert (calls.count("attention"), calls.count("linear") > 2 * 4) == (2, True)


def test_it_is_built_once_and_again_only_when_the_model_changes():
    engine, runners = Engine(model := tiny()), []
    for change in (
        lambda: None,
        lambda: model.model.norm.weight.detach().mul_(1.5),  # it reads the weights where they lie
        lambda: setattr(
            model.model.layers[0].mlp.up_proj, "weight", model.model.layers[1].mlp.up_proj.weight
        ),
        lambda: setattr(model.model.norm.weight, "data", 2 * model.model.norm.weight.data),
        lambda: model(torch.tensor([[3]]), output_hidden_states=True),  # which leaves idle hooks
    ):
        change()
        assert_is_right(engine, model, "ours")
        runners.append(engine._executor._runner)
    assert [runners.index(runner) for runner in runners[:4]] == [0, 0, 2, 3]


@pytest.mark.parametrize(
    ("name", "part", "field", "value"),
    [
        ("llama", "self_attn", "scaling", 1.0),
        ("llama", "input_layernorm", "variance_epsilon", 0.1),
        ("granite", "", "residual_multiplier", 0.1),
        ("llama", "mlp", "act_fn", torch.nn.Tanh()),
    ],
)
def test_it_steps_aside_for_a_module_that_is_not_as_its_config_says(name, part, field, value):
    engine = Engine(model := family(name))
    setattr(model.model.layers[1].get_submodule(part), field, value)
    assert_is_right(engine, model, "its config says")


def test_it_steps_aside_for_a_hook_and_comes_back():
    engine = Engine(model := tiny())
    hook = model.model.layers[1].register_forward_pre_hook(lambda _, inputs: inputs[0].tanh())
    assert_is_right(engine, model, "a hook watches")
    hook.remove()
    assert_is_right(engine, model, "ours")


def test_a_loop_that_is_not_the_familys_runs_as_it_is():
    class Damped(LlamaModel):
        def forward(self, input_ids, position_ids=None, **_):
            x = self.embed_tokens(input_ids)
            places = torch.arange(x.shape[1])[None] if position_ids is None else position_ids
            for layer in self.layers:
                x = layer(x, position_embeddings=self.rotary_emb(x, places)).tanh()
            return BaseModelOutputWithPast(self.norm(x))

    model = tiny("llama", "sdpa", num_hidden_layers=3)
    model.model.__class__ = Damped
    assert_is_right(Engine(model), model, "transformers'")


def test_a_layer_whose_class_was_patched_runs_as_it_is(monkeypatch):
    engine = Engine(model := tiny())
    kind = type(model.model.layers[0])
    monkeypatch.setattr(kind, "forward", lambda *a, f=kind.forward, **k: f(*a, **k).tanh())
    assert_is_right(engine, model, "not transformers' own")


def test_a_change_that_only_the_trial_can_see_is_found(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    with pytest.warns(RuntimeWarning, match="its own decoder .* did not match"):
        engine = Engine(model := tiny())
    assert_is_right(engine, model, "did not match")


def test_a_stack_of_layers_with_no_config_stays_on_the_shared_backend():
    engine = Engine(model := build("hrm_text"))
    assert engine.backend == "shared"
    assert_is_right(engine, model, "transformers'")


def test_an_idle_engine_keeps_no_weights_that_the_model_has_let_go():
    engine = Engine(model := tiny("phi3"))
    engine.score(PREFIX, PATHS, ANSWERS)
    storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    model.half()
    gc.collect()
    assert not any(storage() for storage in storages)


def test_merged_weights_keep_their_values_and_take_no_more_memory():
    model = family("llama")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    merge_in_place(read_spec(ModelInfo(model)))
    assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
    storages = {weight.untyped_storage() for weight in model.parameters()}
    assert len(storages) == len([*model.parameters()]) - 2 * 2 * (2 + 1)  # with the biases
    assert sum(s.nbytes() for s in storages) == sum(w.nbytes for w in model.parameters())


def test_the_digest_is_renewed_only_after_a_change(monkeypatch, folder):
    digests, real = [], identity.digests
    monkeypatch.setattr(identity, "digests", lambda *given: digests.append(1) or real(*given))
    model = brief_writer(tiny_tokenizer())
    users, ours = Scorer(model, tiny_tokenizer()), Scorer.from_pretrained(folder, dtype="float32")

    def weights(scorer):
        return scorer.score("Why?", ["Answer: 3"]).settings["weights"]

    assert weights(users) == weights(users) == weights(ours) == weights(ours)
    ours._pipeline.executor.describe(is_relied_on=True)
    assert len(digests) == 2
    model.lm_head.weight.detach().mul_(2)
    assert (changed := weights(users)) != weights(ours)
    model.lm_head.weight.data.mul_(2)  # which leaves no sign
    assert users._pipeline.executor.describe(is_relied_on=True)["weights"] != changed
