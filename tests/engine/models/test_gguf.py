"""A GGUF file is a model: it gives the numbers of the checkpoint that it was made from."""

import json
import pickle
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from torch.testing import assert_close
from transformers import AutoTokenizer

from pyuqfast import Engine, Policy, Scorer
from pyuqfast.calibration.confidence import Regression
from pyuqfast.engine.models import loading
from pyuqfast.engine.models import tokenizer as tokenizers
from pyuqfast.engine.models.gguf import file as gguf_file
from pyuqfast.engine.models.gguf import loading as gguf_loading
from tests.engine.models.converted import ARCHIVE, CHANGES, model_of
from tests.engine.models.test_kernels import random_blocks
from tests.models import CHAT, SMOL, ids, plain_table, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error:pyuqfast is not using")
REQUEST = *ids(90), ids(30, 1, 7, seed=1), ids(3, seed=2)
TEXT = "So the answer is 1,250.75, said  Zoë in 東京.\n\n\tIT'S  12345 <s>x</s>"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("gguf"), filter="data")
    return folder


def load(file, dtype="float32"):
    return loading.adopt(loading.load(file, "cpu", dtype, None)[0])


def rewritten(
    source, target, tensor=lambda name, data, kind: (data, kind), parts=0, more=None, **settings
):
    """Returns the new file, or its first part."""
    old = gguf_file.GgufFile([source])
    metadata = old.metadata | settings
    most = -(-len(old.tensors) // parts) if parts else 0
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture"), split_max_tensors=most)
    for key, value in metadata.items():
        writer.add_key_value(
            key, value, gguf.GGUFValueType.get_type(value)
        ) if value is not None else None
    for name, (shape, kind, data) in old.tensors.items():
        data, kind = tensor(name, np.frombuffer(data, np.uint8).reshape(*shape[:-1], -1), kind)
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=kind)
    for name, data in (more or {}).items():
        writer.add_tensor(name, data)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return min(target.parent.glob(f"{target.stem}*.gguf"))


@pytest.mark.parametrize("name", CHANGES)
def test_every_family_gives_its_checkpoints_numbers_on_our_decoder(files, name):
    model, expected = load(files / f"{name}.gguf"), plain_table(model_of(name), *REQUEST)
    engine = Engine(model)
    assert_close(engine.score(*REQUEST), expected, atol=1e-4, rtol=0)
    assert_close(
        engine.score(REQUEST[0], [[]], [[5]]),
        plain_table(model, REQUEST[0], [[]], [[5]]),
        atol=1e-4,
        rtol=0,
    )
    facts = engine._executor.explain()
    assert (facts["decoder"], "Q8_0, mapped" in facts["format"]) == ("ours, in native code", True)
    assert not any(x.numel() > 512 for x in model.parameters())  # no matrix has been expanded


@pytest.mark.parametrize("name", CHANGES)
def test_expanded_as_for_a_gpu_it_is_that_checkpoint(files, name, monkeypatch):
    mapped, fill = load(file := files / f"{name}.gguf"), gguf_loading.stored.fill
    monkeypatch.setattr(
        gguf_loading.stored, "fill", lambda *given, **_: fill(*given, keeps_formats=False)
    )
    model = load(file)
    assert_close(
        plain_table(model, *REQUEST), plain_table(model_of(name), *REQUEST), atol=1e-4, rtol=0
    )
    assert Engine(model)._executor.describe() == Engine(mapped)._executor.describe()


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "granite_4"])
@pytest.mark.parametrize(
    ("kind", "fate"), [("BF16", "mapped"), ("F16", "expanded to"), ("MXFP4", "mapped")]
)
def test_each_type_is_mapped_or_expanded_and_info_says_which(files, tmp_path, name, kind, fate):
    def as_type(kind, then=None):
        def convert(_, data, old):
            if old.name != "Q8_0":
                return data, old
            data = gguf.quantize(gguf.dequantize(data, old), new := gguf.GGMLQuantizationType[kind])
            return (
                (gguf.dequantize(data, new), gguf.GGMLQuantizationType.F32) if then else (data, new)
            )

        return rewritten(files / f"{name}.gguf", tmp_path / f"{then}.gguf", convert)

    expected = plain_table(load(as_type(kind, then="F32")), *REQUEST)
    assert_close(Engine(load(as_type(kind))).score(*REQUEST), expected, atol=1e-4, rtol=0)
    facts = Engine(load(as_type(kind), "bfloat16"))._executor.explain()
    assert (f"in {kind}, {fate}" in facts["format"], facts["decoder"][:4]) == (True, "ours")


def test_a_type_with_no_kernel_is_repacked_and_info_says_so(tmp_path, files):
    """Its blocks have 64 weights, which only the way down of the MLP is wide enough for."""

    def with_nvfp4(is_expanded):
        def convert(name, data, kind):
            if not name.endswith("ffn_down.weight"):
                return data, kind
            data, kind = random_blocks("NVFP4", len(data), 1), gguf.GGMLQuantizationType.NVFP4
            if is_expanded:
                return gguf.dequantize(data, kind), gguf.GGMLQuantizationType.F32
            return data, kind

        return load(rewritten(files / "llama.gguf", tmp_path / f"{is_expanded}.gguf", convert))

    engine = Engine(with_nvfp4(False))
    assert_close(engine.score(*REQUEST), plain_table(with_nvfp4(True), *REQUEST), atol=1e-4, rtol=0)
    assert "2 in NVFP4, repacked with no loss, to 0.75" in engine._executor.explain()["format"]


def as_ollamas(files, tmp_path, name, **settings):
    extras = "v.blk.0.ffn_up.weight", "mm.0.weight", "mtp.fc.weight", "a.conv.weight"
    extras = dict.fromkeys(extras, np.ones((4, 32), np.float32))
    return rewritten(files / f"{name}.gguf", tmp_path / "sha256-0.gguf", more=extras, **settings)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "qwen3_5_moe", "ministral3"])
def test_a_blob_of_ollamas_with_towers_and_drafting_layers_is_its_text_model(files, tmp_path, name):
    old, renamed = gguf_file.GgufFile([files / f"{name}.gguf"]), {}
    for theirs, usual in [
        ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
        ("rope.scaling_beta", "attention.temperature_scale"),
        ("rope.local.freq_base", "rope.freq_base_swa"),
    ]:
        prefix = old.architecture
        renamed |= {f"{prefix}.{theirs}": old.setting(usual), f"{prefix}.{usual}": None}
    model = load(as_ollamas(files, tmp_path, name, **renamed))
    expected = plain_table(model_of(name), *REQUEST)
    assert_close(Engine(model).score(*REQUEST), expected, atol=1e-4, rtol=0)


def test_ollamas_first_gemma_3_blobs_get_the_settings_and_the_chat_that_they_lack(files, tmp_path):
    tokens = gguf_file.GgufFile([files / "gemma3.gguf"]).metadata["tokenizer.ggml.tokens"]
    lacking = "gemma3.rope.freq_base", "gemma3.attention.layer_norm_rms_epsilon"
    settings = dict.fromkeys([*lacking, "tokenizer.chat_template"])
    settings["gemma3.context_length"] = 131072
    settings["tokenizer.ggml.tokens"] = ["<start_of_turn>", *tokens[1:], "<image_soft_token>"]
    file = as_ollamas(files, tmp_path, "gemma3", **settings)
    model, tokenizer = loading.load(file, "cpu", "float32", None)

    rope = model_of("gemma3").config.rope_parameters
    rope["full_attention"] = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    expected = plain_table(model_of("gemma3", rope_parameters=rope), *REQUEST)
    assert_close(Engine(model).score(*REQUEST), expected, atol=1e-4, rtol=0)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi "}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert text == "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"


def test_it_brings_its_tokenizer_and_its_chat_template(files):
    original = tiny_tokenizer(chat=CHAT)
    for found in (
        loading.load(files / "llama.gguf", "cpu", None, None)[1],
        tokenizers.load_for_a_server(files / "llama.gguf"),
    ):
        assert found.encode(TEXT) == original.encode(TEXT)
        assert (found.chat_template, found.decode(found.encode(TEXT))) == (CHAT, f"<s>{TEXT}")


@pytest.mark.hub
def test_a_real_vocabulary_splits_a_text_as_its_own_tokenizer_does(files, tmp_path):
    original = AutoTokenizer.from_pretrained(SMOL)
    tokens = original.convert_ids_to_tokens(range(len(original)))
    merges = json.loads(original.backend_tokenizer.to_str())["model"]["merges"]
    own = {
        "tokens": tokens,
        "merges": [*map(" ".join, merges)],
        "pre": "smollm",
        "add_bos_token": False,
    }
    own["token_type"] = [1 + 2 * (token in original.get_added_vocab()) for token in tokens]
    file = rewritten(
        files / "llama.gguf",
        tmp_path / "x.gguf",
        **{f"tokenizer.ggml.{k}": x for k, x in own.items()},
    )
    text = f"<|im_start|>{TEXT}<|im_end|>"
    # As it was trained. transformers' class for it leaves out the step that splits digits.
    expected = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")).encode(text).ids
    assert tokenizers.load_for_a_server(file).encode(text) == expected


def test_a_file_in_parts_is_the_same_model_and_a_missing_part_is_named(files, tmp_path):
    first = rewritten(files / "llama.gguf", tmp_path / "m.gguf", parts=3)
    second = tmp_path / "m-00002-of-00003.gguf"
    weights = [
        Engine(load(x))._executor.describe()["weights"]
        for x in (files / "llama.gguf", first, second)
    ]
    assert len(set(weights)) == 1
    with pytest.raises(ValueError, match="one of 3 parts"):
        load(shutil.copy(first, tmp_path / "renamed.gguf"))
    second.unlink()
    with pytest.raises(ValueError, match=r"00002-of-00003\.gguf is missing"):
        load(first)


def test_a_file_that_is_cut_anywhere_says_so(files, tmp_path):
    whole = (files / "llama.gguf").read_bytes()
    for size in [*range(4, 200, 7), *range(200, len(whole) - 32, 499)]:
        (file := tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(ValueError, match="is cut short"):
            load(file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7'"),
        ({"llama.block_count": None}, "lacks the setting llama.block_count"),
        ({"llama.block_count": 3}, "lacks the weight model.layers.2"),
        ({"llama.feed_forward_length": 96}, "its settings say"),
        ({"tokenizer.ggml.pre": "novel"}, "in the way of 'novel'"),
        (
            {"tensor": lambda name, data, kind: (None if "embd" in name else data, kind)},
            "no embedding",
        ),
    ],
)
def test_a_file_that_we_cannot_run_is_refused_in_one_line(cli, files, tmp_path, change, cause):
    file = rewritten(files / "llama.gguf", tmp_path / "odd.gguf", **change)
    status, _, message = cli("ask", "Why?", "--model", str(file))
    assert (status, cause in message, message.count("\n")) == (2, True, 1), message


def test_other_files_and_options_are_refused_by_their_cause(files, tmp_path):
    (tmp_path / "page.gguf").write_text("<html>Sign in</html>")
    for name, cause in ("page.gguf", "is not a GGUF file"), ("absent.gguf", "There is no file"):
        with pytest.raises(ValueError, match=cause):
            load(tmp_path / name)
    with pytest.raises(ValueError, match="`device_map` in model_kwargs has no effect"):
        Scorer.from_pretrained(files / "llama.gguf", model_kwargs={"device_map": "auto"})


def test_a_name_on_the_hub_finds_the_file_of_its_type(files, tmp_path):
    repo = tmp_path / "models--an-owner--a-repo"
    (snapshot := repo / "snapshots" / ("0" * 40) / "big").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("0" * 40)
    names = {
        "m-q4_k_m": "llama",
        "m-IQ4_K_M": "qwen2",
        "mmproj-Q4_K_M": "phi3",
        "mtp-m-Q4_K_M": "phi3",
        "eagle3-m-Q4_K_M": "phi3",
        "dflash-m-Q4_K_M": "phi3",
        "m-Q6_K": "gemma",
        "m-UD-Q6_K": "granite",
    }
    for name, family in names.items():
        shutil.copy(files / f"{family}.gguf", snapshot.parent / f"{name}.gguf")
    rewritten(files / "qwen3.gguf", snapshot / "m-Q8_0.gguf", parts=2)

    def model_type(kind):
        cached = {"cache_dir": tmp_path, "local_files_only": True}
        return loading.load(f"an-owner/a-repo:{kind}", "cpu", None, None, cached)[
            0
        ].config.model_type

    assert [*map(model_type, ["Q4_K_M", "q8_0", "UD-Q6_K"])] == ["llama", "qwen3", "granite"]
    for kind, cause in ("Q4_K", "has no GGUF file"), ("Q6_K", "more of one's name"):
        with pytest.raises(ValueError, match=cause):
            model_type(kind)


@pytest.mark.parametrize("name", ["hf.co/o/r:Q4_K_M", "https://huggingface.co/o/r", "o/r:q4_k_m"])
def test_a_file_that_is_on_the_disk_is_found_without_asking_the_hub(
    files, tmp_path, monkeypatch, name
):
    (snapshot := tmp_path / "models--o--r" / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text("0" * 40)
    shutil.copy(files / "llama.gguf", snapshot / "m-Q4_K_M.gguf")
    shutil.copy(files / "gemma.gguf", snapshot / "m-Q8_0.gguf")
    offline = {"cache_dir": tmp_path, "local_files_only": True}
    assert loading.load("o/r", "cpu", None, None, offline)[0].config.model_type == "llama"

    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It asked the Hub."))
    model, _ = loading.load(name, "cpu", None, None, {"cache_dir": tmp_path})
    assert model.config.model_type == "llama"


def test_a_tokenizer_on_the_hub_is_read_from_the_start_of_its_file(files, tmp_path, monkeypatch):
    whole, asked = (files / "llama.gguf").read_bytes(), []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            listing = json.dumps([{"type": "file", "path": "m-Q8_0.gguf", "size": 1, "oid": "0"}])
            asked.append(self.headers["Range"])
            size = int((asked[-1] or "-0").rpartition("-")[2]) + 1
            self.send_response(200 if "/o/r/" in self.path else 404)
            self.end_headers()
            self.wfile.write(whole[:size] if "/resolve/" in self.path else listing.encode())

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        code = "from pyuqfast.engine.models import tokenizer as t; t._MOST_HEADER_BYTES = 9000; "
        code += f"print(t.load_for_a_server('o/r:Q8_0').encode({TEXT!r}))"
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        printed = subprocess.check_output([sys.executable, "-c", code])
        hub.shutdown()
    assert json.loads(printed) == tiny_tokenizer().encode(TEXT)
    assert (asked[-1], list(tmp_path.rglob("*.gguf"))) == ("bytes=0-8999", [])


def test_a_folder_with_one_model_is_that_model_and_a_tilde_is_home(files, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(files / "llama.gguf", tmp_path / "m.gguf")
    shutil.copy(files / "phi3.gguf", tmp_path / "imatrix_unsloth.gguf")
    assert {load(name).config.model_type for name in (tmp_path, "~/m.gguf")} == {"llama"}
    shutil.copy(files / "phi3.gguf", tmp_path / "n.gguf")
    with pytest.raises(ValueError, match=r"holds m\.gguf and n\.gguf"):
        load(tmp_path)


def test_a_policy_knows_the_file_by_its_weights_and_a_scorer_can_be_pickled(files, tmp_path):
    def nudged(name, data, kind):
        data = data.copy()
        data[0, 5] ^= name == "blk.1.ffn_up.weight"
        return data, kind

    def score(file, **options):
        return Scorer.from_pretrained(file, dtype="float32", **options).score("Why?", ["Answer: 3"])

    first = score(files / "qwen3.gguf")
    policy = Policy(0.1, 0.5, 1.0, first.settings, Regression({}, 0.0))
    assert (
        score(shutil.copy(files / "qwen3.gguf", tmp_path / "no suffix"), policy=policy).confidence
        == 0.5
    )
    with pytest.raises(ValueError, match="fitted with the model"):
        score(
            rewritten(
                files / "qwen3.gguf",
                tmp_path / "b.gguf",
                lambda n, x, k: nudged(n, x, k) if x.ndim > 1 else (x, k),
            ),
            policy=policy,
        )
    scorer = pickle.loads(
        pickle.dumps(Scorer.from_pretrained(files / "qwen3.gguf", dtype="float32"))
    )
    assert scorer.score("Why?", ["Answer: 3"]).nll == first.nll


def test_a_probe_is_fitted_and_a_run_resumes(cli, files):
    paths = [" The answer is 7.", " The answer is 3."]
    records = [{"question": f"Is it {i}?", "paths": paths[i % 2 :], "gold": 7} for i in range(60)]
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    model = "--model", str(files / "qwen3_5.gguf")
    assert cli("probe", "in.jsonl", "-o", "probe.safetensors", *model)[0] == 0
    run = "run", "in.jsonl", "-o", "out.jsonl", "--probe", "probe.safetensors", *model
    assert (cli(*run)[0], "Resumed after 60" in cli(*run)[2]) == (0, True)
    assert "probe" in json.loads(Path("out.jsonl").read_text().splitlines()[0])["measures"]


def test_drafts_are_on_and_change_no_path(files):
    model, how = (
        load(files / "llama.gguf"),
        {"n_paths": 2, "max_new_tokens": 60, "temperature": 0.3, "seed": 0},
    )
    engine = Engine(model)
    assert int(engine._executor.explain()["draft rows"]) > 2
    assert engine.sample(*ids(9), **how) == Engine(model, draft_rows=0).sample(*ids(9), **how)
