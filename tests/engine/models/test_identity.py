"""A model is known by all of it, in the same way wherever it runs."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from pyuqfast import Policy, Scorer
from pyuqfast.calibration.confidence import Regression
from pyuqfast.engine.models import identity
from tests.models import CHAT, SMOL, tiny_tokenizer, tiny_writer
from tests.probes import random_probe
from tests.release.cases import model_of


def settings(model, tokenizer=None):
    return Scorer(model, tokenizer or tiny_tokenizer(), template=None).score("Q", ["A: 1"]).settings


def swap_rows(model, _):
    rows = model.get_input_embeddings().weight.data
    rows[[101, 102]] = rows[[102, 101]]


def scale_adapter(model, _):
    model.base_model.model.model.layers[0].self_attn.q_proj.scaling["default"] *= 8


CHANGES = {
    "two rows": swap_rows,
    "one number": lambda model, _: model.lm_head.weight.data[5, 1].add_(1e-6),
    "an adapter's scale": scale_adapter,
    "rope": lambda model, _: model.config.rope_parameters.update(rope_theta=99.0),
    "the chat template": lambda _, tokenizer: setattr(tokenizer, "chat_template", CHAT),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_policy_and_a_probe_refuse_a_model_that_differs_in(change):
    adapter = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tokenizer = copy.deepcopy(tiny_tokenizer())
    model = get_peft_model(tiny_writer(tokenizer), adapter).eval()
    policy = Policy(0.1, 0.5, 1.0, settings(model), Regression({}, 0.0))
    fitted = {"policy": policy, "probe": random_probe(model, tokenizer)}
    scorers = [Scorer(model, tokenizer, template=None, **{n: x}) for n, x in fitted.items()]
    CHANGES[change](model, tokenizer)
    for scorer in scorers:
        with pytest.raises(ValueError, match=r"fitted with the (model|tokenizer)"):
            scorer.score("Q", ["A: 1"])


def test_another_tokenizer_is_another_model():
    model = tiny_writer(tiny_tokenizer())
    first, second = (settings(model, tiny_tokenizer(kind)) for kind in ("bytes", "pieces"))
    assert first["tokenizer_digest"] != second["tokenizer_digest"]


def test_a_checkpoint_is_the_same_in_any_dtype_that_holds_it_and_however_it_is_loaded(tmp_path):
    (model := tiny_writer(tiny_tokenizer()).bfloat16()).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    found = [settings(model)] + [
        Scorer.from_pretrained(tmp_path, dtype=dtype).score("Q", ["A: 1"]).settings
        for dtype in ("float32", "bfloat16")
    ]
    assert len({(one["weights"], one["tokenizer_digest"]) for one in found}) == 1


def test_quantised_and_offloaded_weights_count(tmp_path):
    pytest.importorskip("bitsandbytes")
    accelerate, found = pytest.importorskip("accelerate"), []
    for factor in 1, 2:
        model = tiny_writer(tiny_tokenizer(), hidden_size=64, intermediate_size=128)
        with torch.no_grad():
            model.model.layers[0].mlp.up_proj.weight[1] *= factor
        model.save_pretrained(tmp_path)
        how = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
        found.append(settings(AutoModelForCausalLM.from_pretrained(tmp_path, **how))["weights"])
        found.append(settings(accelerate.cpu_offload(model, execution_device="cpu"))["weights"])
    assert len(set(found)) == 4


RELEASED = json.loads((Path(__file__).parents[2] / "data/eb3f300/digests.json").read_text())


@pytest.mark.parametrize("family", RELEASED["5.27"])
def test_a_checkpoint_has_one_digest_under_every_transformers_and_keeps_its_stored_ones(family):
    """`make test-floors` runs this under the oldest transformers."""
    own = settings(model := model_of(family))
    assert own["weights"] == RELEASED["5.17" if family == "falcon" else "5.27"][family]
    for version in [*RELEASED][: 1 if transformers.__version__.startswith("5.17") else None]:
        stored = own | {"weights": RELEASED[version][family], "former_weights": None}
        policy = Policy(0.1, 0.5, 1.0, stored, Regression({}, 0.0))
        scorer = Scorer(model, tiny_tokenizer(), template=None, policy=policy)
        assert scorer.score("Q", ["A: 1"]).confidence is not None
    with pytest.raises(ValueError, match="fitted with the model"):
        Scorer(model_of(family, seed=1), tiny_tokenizer(), template=None, policy=policy)


def test_a_run_resumes_under_its_former_digest(cli):
    model_of("phi").save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    Path("in.txt").write_text("Why?\n")
    run = "run", "in.txt", "-o", "out.jsonl", "--model", "model", "--max-new-tokens", "2"
    assert cli(*(run := (*run, "--dtype", "float32")))[0] == 0
    sidecar = Path("out.jsonl.run.json")
    for digest, status in (RELEASED["5.17"]["phi"], 0), (RELEASED["5.17"]["falcon"], 2):
        sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"weights": digest}))
        assert cli(*run)[0] == status


def test_no_code_for_saving_runs(monkeypatch):
    expected = settings(model := tiny_writer(tiny_tokenizer()))
    for name in "state_dict", "_save_to_state_dict":
        monkeypatch.setattr(torch.nn.Module, name, None)
    assert settings(model) == expected


@pytest.mark.parametrize("kind", ["4", "4 nested", "8"])
def test_a_quantised_model_keeps_the_digest_of_its_state_dict(kind, tmp_path):
    pytest.importorskip("bitsandbytes")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "attention_bias": True}
    tiny_writer(tiny_tokenizer(), **sizes).save_pretrained(tmp_path)
    bits = {f"load_in_{kind[0]}bit": True, "bnb_4bit_use_double_quant": "nested" in kind}
    how = {"quantization_config": BitsAndBytesConfig(**bits), "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **how)
    saved = torch.nn.Module()
    for number, tensor in enumerate(model.state_dict().values()):
        saved.register_buffer(f"tensor{number}", tensor)
    assert identity.digests(saved, model.config)[0] in identity.digests(model, model.config)


@pytest.mark.hub
def test_a_4_bit_model_gives_its_own_numbers_and_is_left_as_it_was_found():
    pytest.importorskip("bitsandbytes")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    how = {"quantization_config": nf4, "device_map": "cpu"}
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32", **how),
        AutoTokenizer.from_pretrained(SMOL),
    )
    weight = model.model.layers[0].mlp.up_proj.weight
    before = weight.data.clone(), weight.quant_state.absmax.clone()
    scorer, given = Scorer(model, tokenizer), ("The capital of France?", ["The answer is Paris."])
    first = scorer.score(*given)
    torch.testing.assert_close((weight.data, weight.quant_state.absmax), before, atol=0, rtol=0)

    prompt = tokenizer("One, two, three, four,", return_tensors="pt")
    assert "five" in tokenizer.decode(model.generate(**prompt, max_new_tokens=2)[0])  # may repack
    ours = Scorer.from_pretrained(SMOL, model_kwargs=how).score(*given)
    whole = Scorer.from_pretrained(SMOL, dtype="float32").score(*given)
    again = Scorer(model, tokenizer)
    assert again.backend == "shared"
    for estimate in first, scorer.score(*given), again.score(*given), ours:
        assert estimate.settings["weights"] == first.settings["weights"]
        assert estimate.nll == pytest.approx(whole.nll, abs=1.5)  # what 4 bits lose
        assert estimate.nll == pytest.approx(first.nll, abs=0.3)
