"""Checkpoints as they are published: with a vision tower, an adapter, or quantised weights."""

import json
import re
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from pyuqfast import Engine, Scorer
from pyuqfast.prompts.prompter import Question
from pyuqfast.scorer import pipeline_of
from tests.engine.local.test_decoder import family
from tests.hybrids import EXPERTS
from tests.models import CONFIGS, tiny, tiny_tokenizer, tiny_writer

PATHS = [" So the answer is 18.", " It is football. The answer is 5."]
SIZE = {"vocab_size": len(tiny_tokenizer()) + 8}
SMALL = {"hidden_size": 16, "intermediate_size": 16}
QWEN_VISION = SMALL | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
WITH_VISION = {
    "mistral3": (
        CONFIGS["llama"] | {"model_type": "mistral"},
        SMALL | {"num_hidden_layers": 1, "num_attention_heads": 2, "model_type": "pixtral"},
        "shared",
    ),
    "qwen3_vl": (
        CONFIGS["qwen3"]
        | {"head_dim": 16, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
        QWEN_VISION | {"deepstack_visual_indexes": [0]},
        "shared",
    ),
    "qwen3_5_moe": (CONFIGS["qwen3_5_text"] | EXPERTS, QWEN_VISION, "shared"),
    "qwen3_5": (CONFIGS["qwen3_5_text"], QWEN_VISION, "shared"),
}


def assert_scores_as(model, scorer, tolerance=1e-4):
    tokenizer = pipeline_of(scorer).method.members[0].vocabulary._tokenizer
    expected = Scorer(model, tokenizer, template=None, backend="plain").score("Why?", PATHS)
    found = scorer.score("Why?", PATHS)
    for ours, plain in zip(found.paths, expected.paths, strict=True):
        assert ours.logprob == pytest.approx(plain.logprob, abs=tolerance)


def load(folder, **options):
    return Scorer.from_pretrained(folder, template=None, dtype="float32", device="cpu", **options)


@pytest.mark.parametrize("kind", WITH_VISION)
def test_a_checkpoint_with_a_vision_tower_loads_as_its_text_model(kind, tmp_path):
    text, vision, backend = WITH_VISION[kind]
    text = {k: v for k, v in (text | SIZE).items() if k != "model_type" or kind == "mistral3"}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    scorer = load(tmp_path)
    assert (scorer.backend, pipeline_of(scorer).executor.explain()["decoder"][:4]) == (
        backend,
        "ours",
    )
    assert_scores_as(model, scorer)
    assert len(scorer.ask("Why?", n_paths=2, max_new_tokens=4).paths) == 2
    loaded = pipeline_of(scorer).executor.model.module
    assert not any("vis" in name for name, _ in loaded.named_parameters())


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_a_folder_saved_by_peft(folder, tmp_path, with_tokenizer):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora).eval()
    model.save_pretrained(tmp_path)
    if with_tokenizer:
        tiny_tokenizer().save_pretrained(tmp_path)
    assert_scores_as(model, scorer := load(tmp_path))
    assert abs(scorer.score("Why?", PATHS).nll - load(folder).score("Why?", PATHS).nll) > 0.01


def test_a_quantised_checkpoint(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    tiny_writer(tiny_tokenizer(), hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    four_bits = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32", **four_bits)
    model.save_pretrained(saved := tmp_path / "4 bits")
    tiny_tokenizer().save_pretrained(saved)

    as_it_loads = Scorer.from_pretrained(
        tmp_path, template=None, dtype="float32", model_kwargs=four_bits
    )
    for scorer in load(saved), as_it_loads:
        executor = pipeline_of(scorer).executor
        layer = executor.model.module.model.layers[0].mlp.up_proj
        assert (type(layer), executor.backend) == (bitsandbytes.nn.Linear4bit, "shared")
        assert_scores_as(model, scorer, 0.02)  # its kernels may round to bfloat16
    assert (
        abs(load(saved).score("Why?", PATHS).nll - load(tmp_path).score("Why?", PATHS).nll) > 0.05
    )


def altered(folder, tmp_path, **fields):
    for file in Path(folder).iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("method", "package"),
    [("awq", "gptqmodel"), ("gptq", "optimum"), ("compressed-tensors", "compressed.tensors")],
)
def test_a_missing_package_is_named_in_one_line(cli, folder, tmp_path, method, package):
    model = altered(folder, tmp_path, quantization_config={"quant_method": method, "bits": 4})
    status, _, message = cli("ask", "Why?", "--model", model)
    assert (status, message.count("\n")) == (2, 1)
    assert re.search(package, message)


def test_a_checkpoint_that_lacks_weights_is_refused(folder, tmp_path):
    with pytest.raises(ValueError, match=r"lacks 9 of the weights.*layers.2"):
        load(altered(folder, tmp_path, num_hidden_layers=3))


def test_a_checkpoints_own_code_runs_only_if_the_user_asks(cli, folder, tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    model = altered(folder, tmp_path, model_type="own", auto_map=classes)
    (tmp_path / "own.py").write_text(
        f"import transformers\nopen({str(ran := tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    ask = "ask", "Why?", "--model", model, "--max-new-tokens", "2"
    status, _, message = cli(*ask)
    assert (status, "trust_remote_code" in message, ran.exists()) == (2, True, False)
    assert cli(*ask, "--model-kwargs", '{"trust_remote_code": true}')[0] == 0
    assert ran.exists()


def test_model_kwargs_are_checked_and_a_token_is_not_recorded(cli, folder, tmp_path):
    with pytest.raises(ValueError, match="`device` and `device_map`"):
        load(folder, model_kwargs={"device_map": "auto"})
    assert "JSON object" in cli("ask", "Why?", "--model-kwargs", "device_map=auto")[2]
    (tmp_path / "in.txt").write_text("Why?\n")
    run = "run", "in.txt", "-o", "out.jsonl", "--model", folder, "--max-new-tokens", "2"
    assert cli(*run, "--model-kwargs", '{"token": "hf_secret", "rms_norm_eps": 0.1}')[0] == 0
    assert not any("hf_secret" in file.read_text() for file in tmp_path.iterdir())
    assert "rms_norm_eps" in cli(*run)[2]


@pytest.mark.long
def test_a_mistral_checkpoint_keeps_its_chat_template_beside_mistral_common(tmp_path):
    tekken = files("mistral_common") / "data" / "tekken_240911.json"
    (tmp_path / "tekken.json").write_bytes(tekken.read_bytes())
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
    )
    tiny("mistral", vocab_size=131072, max_position_embeddings=2048).save_pretrained(tmp_path)
    assert type(AutoTokenizer.from_pretrained(tmp_path)).__name__ == "MistralCommonBackend"
    member = Scorer.from_pretrained(tmp_path, template="instruction")._pipeline.method.members[0]
    assert member.prompter.render(Question("Why?")).text.startswith("[INST]Why?")


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "granitemoe"])
def test_experts_load_from_several_files_as_transformers_loads_them(name, tmp_path):
    model = family(name, **SIZE)
    model.generation_config.eos_token_id = [2, 77]
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    tiny_tokenizer().save_pretrained(tmp_path)
    assert_scores_as(model, scorer := load(tmp_path))
    ours, theirs = (
        pipeline_of(scorer).executor,
        Engine(AutoModelForCausalLM.from_pretrained(tmp_path)),
    )
    assert (ours.describe(), ours.model.eos_ids) == (theirs._executor.describe(), {2, 77})
    with pytest.raises(ValueError, match=r"lacks \d+ of the weights"):
        load(altered(tmp_path, tmp_path, num_hidden_layers=3, layer_types=["full_attention"] * 3))
