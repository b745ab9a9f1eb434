"""A model file gives the right numbers, or is refused by its cause."""

import json
import shutil
import struct
import tarfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

from pyuqfast import Engine, Scorer
from pyuqfast.engine.models import tokenizer as tokenizers
from pyuqfast.engine.models.gguf.file import GgufFile
from tests.engine.models.converted import ARCHIVE, model_of
from tests.engine.models.test_fp8 import save_in_fp8
from tests.engine.models.test_gguf import REQUEST, load, rewritten
from tests.models import CHAT, plain_table, tiny_tokenizer


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("gguf"), filter="data")
    return folder


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({n: x for n, x in config.items() if x is not None})
    )


def edit_tensors(folder, edit):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("config", [{"quant_method": "modelopt", "quant_algo": "FP8"}, None])
def test_fp8_from_modelopt_runs_with_its_scales(tmp_path, config):
    expected = plain_table(save_in_fp8("llama", "tensor", tmp_path), *REQUEST)
    edit_config(tmp_path, quantization_config=config)
    scales = {"model.layers.0.mlp.up_proj.input_scale": torch.ones(())}  # of activations
    edit_tensors(tmp_path, lambda tensors: tensors.update(scales))
    assert_close(Engine(load(tmp_path)).score(*REQUEST), expected, atol=1e-4, rtol=0)


def test_fp8_without_its_head_is_refused(tmp_path):
    save_in_fp8("llama", "tensor", tmp_path, tie_word_embeddings=False)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(ValueError, match=r"lacks the weight lm_head\.weight"):
        load(tmp_path)


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(
    ("name", "is_an_extra"),
    [
        ("model.layers.0.mlp.up_proj.pre_quant_scale", False),
        ("model.layers.0.input_layernorm.bias", False),
        ("model.layers.9.mlp.up_proj.weight", False),
        ("mtp.fc.weight", True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", True),
    ],
)
def test_a_weight_that_nothing_uses_is_refused(tmp_path, is_fp8, name, is_an_extra):
    model = model_of("llama")
    if is_fp8:
        model = save_in_fp8("llama", "tensor", tmp_path)
    else:
        model.save_pretrained(tmp_path)
        tiny_tokenizer().save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: torch.ones(32)}))

    if is_an_extra:
        found = Engine(load(tmp_path)).score(*REQUEST)
        assert_close(found, plain_table(model, *REQUEST), atol=1e-4, rtol=0)
    else:
        with pytest.raises(ValueError, match=f"does not use, such as {name}"):
            load(tmp_path)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3_5", "granite_4", "lfm2"])
@pytest.mark.parametrize("share", [0.02, 0.3, 0.8])
def test_a_file_whose_tail_is_zeros_is_refused(files, tmp_path, name, share):
    whole = (files / f"{name}.gguf").read_bytes()
    size = sum(len(entry.data) for entry in GgufFile([files / f"{name}.gguf"]).tensors.values())
    lost = int(share * size)
    (file := tmp_path / "m.gguf").write_bytes(whole[:-lost] + bytes(lost))
    with pytest.raises(ValueError, match="ends in zeros"):
        load(file)


@pytest.mark.parametrize(("shift", "cause"), [(-32, "overlaps"), (32, "gap"), (1, "not aligned")])
def test_a_tensor_out_of_its_place_is_refused(files, tmp_path, shift, cause):
    whole = bytearray((files / "llama.gguf").read_bytes())
    name = b"blk.1.ffn_up.weight"
    at = whole.index(name) + len(name) + 4 + 2 * 8 + 4  # after its dimensions and its type
    struct.pack_into("<Q", whole, at, struct.unpack_from("<Q", whole, at)[0] + shift)
    (file := tmp_path / "m.gguf").write_bytes(whole)
    with pytest.raises(ValueError, match=cause):
        load(file)


SETTINGS = """llama.block_count llama.embedding_length llama.attention.head_count
llama.attention.head_count_kv llama.rope.freq_base llama.rope.dimension_count llama.context_length
llama.attention.layer_norm_rms_epsilon tokenizer.ggml.tokens tokenizer.ggml.merges
tokenizer.ggml.model general.architecture"""


@settings(max_examples=80)
@given(
    st.sampled_from(SETTINGS.split()), st.sampled_from(["many", -3, [1, 2], ["x"], float("nan")])
)
def test_a_setting_of_the_wrong_kind_is_refused(files, tmp_path_factory, key, value):
    if key == "general.architecture" and not isinstance(value, str):
        value = str(value)
    file = rewritten(
        files / "llama.gguf", tmp_path_factory.mktemp("odd") / "m.gguf", **{key: value}
    )
    with pytest.raises(ValueError, match=r"m\.gguf"):
        load(file)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llama", {"tokenizer.ggml.pre": None}, "does not say how its tokenizer splits"),
        ("llama", {"tokenizer.ggml.pre": "default"}, "does not say how its tokenizer splits"),
        ("llama", {"llama.block_count": 1}, "blk.1"),
        ("llama", {"llama.block_count": 1 << 30}, "cannot hold"),
        ("llama", {"llama.attention.clamp_kqv": 8.0}, "clamp_kqv"),
        ("llama", {"llama.attention.causal": False}, "causal"),
        ("llama", {"llama.rope.scaling.type": "novel"}, "in a way that we do not know"),
        ("qwen2", {"qwen2.rope.dimension_count": 4}, "only part of each head"),
        ("gemma3", {"gemma3.rope.freq_base": None}, "lacks the setting gemma3.rope.freq_base"),
        (
            "gemma3",
            {"gemma3.rope.global.freq_base": 1e6, "tokenizer.chat_template": None},
            "no chat template",
        ),
    ],
)
def test_no_setting_that_shapes_the_numbers_is_guessed(files, tmp_path, name, change, cause):
    with pytest.raises(ValueError, match=cause):
        load(rewritten(files / f"{name}.gguf", tmp_path / "m.gguf", **change))


@pytest.mark.parametrize("key", ["rope.scale_linear", "rope.scaling.factor"])
def test_a_factor_with_no_type_scales_linearly(files, tmp_path, key):
    file = rewritten(files / "granite.gguf", tmp_path / "m.gguf", **{f"granite.{key}": 4.0})
    rope = model_of("granite").config.rope_parameters | {"rope_type": "linear", "factor": 4.0}
    expected = plain_table(model_of("granite", rope_parameters=rope), *REQUEST)
    assert_close(Engine(load(file)).score(*REQUEST), expected, atol=1e-4, rtol=0)


def test_ollamas_names_for_the_bases_are_read(files, tmp_path):
    renamed = {"gemma3.rope.freq_base": None, "gemma3.rope.freq_base_swa": None}
    old = GgufFile([files / "gemma3.gguf"])
    renamed["gemma3.rope.global.freq_base"] = old.setting("rope.freq_base")
    renamed["gemma3.rope.local.freq_base"] = old.setting("rope.freq_base_swa")
    file = rewritten(files / "gemma3.gguf", tmp_path / "m.gguf", **renamed)
    expected = plain_table(model_of("gemma3"), *REQUEST)
    assert_close(Engine(load(file)).score(*REQUEST), expected, atol=1e-4, rtol=0)


def test_a_partial_rotation_turns_only_the_first_pairs(files, tmp_path, monkeypatch):
    """llama.cpp turns the first pairs of neighbours, with the frequencies of a narrower head."""
    old = GgufFile([files / "llama.gguf"])
    turned = old.setting("rope.dimension_count") // 2

    def without_factors(name, data, kind):
        return None if name.startswith("rope_f") else data, kind

    change = {"llama.rope.dimension_count": turned}
    file = rewritten(files / "llama.gguf", tmp_path / "m.gguf", without_factors, **change)
    found = Engine(load(file)).score(*REQUEST)

    def rotated(x):
        frequencies = old.setting("rope.freq_base") ** (-torch.arange(0, turned, 2) / turned)
        angles = torch.arange(x.shape[2])[:, None] * frequencies
        pairs = torch.complex(*x.chunk(2, -1))
        pairs[..., : turned // 2] *= torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    monkeypatch.setattr(
        modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (rotated(q), rotated(k))
    )
    assert_close(found, plain_table(model_of("llama"), *REQUEST), atol=1e-4, rtol=0)


def tokenizer_with(files, tmp_path, **changes):
    changes = {f"tokenizer.{key}": x for key, x in changes.items()}
    return tokenizers.load_for_a_server(
        rewritten(files / "llama.gguf", tmp_path / "m.gguf", **changes)
    )


@pytest.mark.parametrize(
    ("pre", "adds_bos"), [("tekken", True), ("lfm2", True), ("llama3", True), ("qwen2", False)]
)
def test_where_a_file_does_not_say_bos_is_as_in_llama_cpp(files, tmp_path, pre, adds_bos):
    tokenizer = tokenizer_with(files, tmp_path, **{"ggml.pre": pre, "ggml.add_bos_token": None})
    assert (tokenizer.encode("Hi")[0] == tokenizer.bos_token_id) == adds_bos


@pytest.mark.parametrize("template", [CHAT, CHAT.removeprefix("{{ bos_token }}")])
def test_a_chat_has_one_bos_if_the_file_asks_for_one(files, tmp_path, template):
    tokenizer = tokenizer_with(files, tmp_path, chat_template=template)
    text = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert text == "<s>user: Hi</s>\n"


def test_a_files_template_for_tools_is_kept(files, tmp_path):
    tokenizer = tokenizer_with(files, tmp_path, **{"chat_template.tool_use": f"{CHAT}tools"})
    assert tokenizer.chat_template == {"default": CHAT, "tool_use": f"{CHAT}tools"}


def write_vocabulary(file, marks=(), adds_space=None):
    """Of SentencePiece's kind, with a token for each letter."""
    tokens = ["<unk>", "<s>", "</s>", "▁", *"abcdefghijklmnopqrstuvwxyz", *marks]
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores(np.zeros(len(tokens)).tolist())
    writer.add_token_types([2, 3, 3] + [1] * 27 + [3] * len(marks))
    if adds_space is not None:
        writer.add_add_space_prefix(adds_space)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return tokenizers.load_for_a_server(file)


@pytest.mark.parametrize(("adds_space", "expected"), [(None, "▁hi</s>▁a"), (False, "hi</s>a")])
def test_a_space_goes_before_a_text_only_if_the_file_wants_it(tmp_path, adds_space, expected):
    tokenizer = write_vocabulary(tmp_path / "m.gguf", adds_space=adds_space)
    assert "".join(tokenizer.tokenize("hi</s>a")) == expected


@pytest.mark.parametrize(
    ("marks", "ends"),
    [
        (["<end_of_turn>", "<start_of_turn>"], {"<end_of_turn>"}),
        (["<|end|>", "<turn|>"], {"<|end|>", "<turn|>"}),
        (["<|end|>", "<|return|>", "<|call|>"], {"<|return|>", "<|call|>"}),
    ],
)
def test_a_server_is_told_of_every_token_that_ends_a_turn(tmp_path, marks, ends):
    tokenizer = write_vocabulary(tmp_path / "m.gguf", marks)
    found = tokenizer.convert_ids_to_tokens(sorted(tokenizers.eos_ids_beside(tokenizer)))
    assert set(found) == {"</s>", *ends}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
@pytest.mark.parametrize("share", [1, 0.1])
def test_a_file_that_is_written_over_is_named_and_one_that_is_renamed_over_is_harmless(
    files, tmp_path, kind, share
):
    def loaded(folder):
        folder.mkdir()
        if kind == "gguf":
            shutil.copy(files / "llama.gguf", folder / "model.gguf")
        else:
            model_of("llama").save_pretrained(folder)
            tiny_tokenizer().save_pretrained(folder)
        file = folder / f"model.{kind}"
        return Scorer.from_pretrained(file if kind == "gguf" else folder, dtype="float32"), file

    (first, overwritten), (second, replaced) = loaded(tmp_path / "a"), loaded(tmp_path / "b")
    before = first.score("Why?", ["Answer: 3"]).nll
    other = bytes(int(share * overwritten.stat().st_size))
    overwritten.write_bytes(other)
    (tmp_path / "new").write_bytes(other)
    (tmp_path / "new").replace(replaced)

    with pytest.raises(ValueError, match=f"model.{kind} was written over"):
        first.score("Why?", ["Answer: 3"])
    assert second.score("Why?", ["Answer: 3"]).nll == pytest.approx(before, abs=1e-5)
