"""Weights that stay quantised on a GPU, and are expanded into scratch as they are multiplied."""

import tarfile

import pytest
import torch
from torch.testing import assert_close

from pyuqfast import _C
from pyuqfast.engine.kernels import checks, expand_kernel, gpu_products
from pyuqfast.engine.kernels.expert_kernel import Groups
from pyuqfast.engine.kernels.quantised import FORMATS
from pyuqfast.engine.models import loading, stored
from pyuqfast.engine.models.gguf.file import GgufFile
from tests.engine.gpu.stand_ins import DEVICE, ON_GPU, mutate, triton_engine, use_graphs
from tests.engine.local.test_device_discipline import Watch
from tests.engine.models.converted import ARCHIVE, CHANGES, model_of
from tests.engine.models.test_fp8 import save_in_fp8
from tests.engine.models.test_kernels import random_weight
from tests.models import ids, long_but, plain_table


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("gguf"), filter="data")
    return folder


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_is_expanded_as_its_reference_expands_it(kind):
    weight, values = random_weight(kind, 7, 3)
    found = torch.full(values.shape, torch.nan, device=DEVICE)
    expand_kernel.expand(weight.to(DEVICE), found)
    assert_close(found.cpu(), values, rtol=1e-6, atol=1e-6 * values.abs().max())


@pytest.mark.parametrize("kind", ["Q4_K", "FP8"])
@pytest.mark.parametrize("rows", [3, 130])
def test_a_product_matches_float64_also_in_parts(kind, rows, monkeypatch):
    monkeypatch.setattr(gpu_products, "_MOST_SCRATCH", 1)
    weight, values = random_weight(kind, 140, 1)
    x, bias = torch.randn(1, rows, values.shape[1]), torch.randn(140)
    found = gpu_products.linear(x.to(DEVICE), weight.to(DEVICE), bias.to(DEVICE))
    assert_close(found.cpu().double(), x.double() @ values.double().T + bias, rtol=1e-4, atol=1e-4)


def test_only_the_experts_that_are_chosen_are_expanded():
    weight, values = random_weight("Q8_0", 3 * 8, 2)
    chosen, x = torch.tensor([[2], [0], [2]]), torch.randn(3, 64)
    groups = Groups.of(chosen.to(DEVICE), 3)
    expand_kernel.expand(
        weight.to(DEVICE), scratch := torch.zeros(24, 64, device=DEVICE), groups.starts
    )
    assert [bool(part.any()) for part in scratch.chunk(3)] == [True, False, True]
    expected = (values.view(3, 8, 64)[chosen[:, 0]] @ x[..., None])[..., 0]
    assert_close(gpu_products.grouped(groups, x.to(DEVICE), weight.to(DEVICE)).cpu(), expected)


@pytest.mark.skipif(ON_GPU, reason="a stray read would spoil the device for the other tests")
def test_a_kernel_that_expands_wrongly_refuses_the_model(monkeypatch, tmp_path):
    weight, _ = random_weight("Q6_K", 20, 1)
    checks.require_expansion([weight], DEVICE, torch.bfloat16)
    mutate(monkeypatch, tmp_path, expand_kernel, "(code - 32) * (signed", "(code - 31) * (signed")
    with pytest.raises(ValueError, match="Q6_K does not work"):
        checks.require_expansion([weight], DEVICE, torch.bfloat16)


@pytest.mark.parametrize("name", long_but(["llama"], ["llama", "qwen3_moe", "qwen3_5", "phi3"]))
def test_a_gguf_file_runs_on_our_decoder_inside_graphs(files, name, monkeypatch):
    replays = use_graphs(monkeypatch)
    monkeypatch.setattr(_C, "expand", expand_kernel.expand)  # A recording would miss the CPU's.
    model, _ = loading.load(files / f"{name}.gguf", DEVICE, "float32", None)
    engine = triton_engine(loading.adopt(model), prefix_cache_tokens=0)
    for seed in range(3):
        request = *ids(4, seed=seed), ids(1, 2), ids(1)
        assert_close(
            engine.score(*request), plain_table(model_of(name), *request), atol=1e-4, rtol=0
        )
    assert (engine._executor.explain()["decoder"], bool(replays)) == ("ours, in Triton", True)


def bytes_of(model):
    held = [x for weight in stored.quantised_weights(model) for x in (weight.data, weight.scales)]
    weights = [x for m in model.modules() for x in vars(m).values() if isinstance(x, stored.Stored)]
    held += [part for weight in weights for part in weight.parts if torch.is_tensor(part)]
    tensors = {id(x): x for x in [*held, *model.parameters()] if x is not None}
    assert all(tensor.is_meta for tensor in tensors.values())
    return sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("name", CHANGES)
def test_on_the_meta_device_a_file_takes_no_more_than_its_size_and_no_pass_waits(files, name):
    file = files / f"{name}.gguf"
    model, _ = loading.load(file, "meta", "bfloat16", None)
    assert bytes_of(model) <= 1.15 * sum(len(x.data) for x in GgufFile([file]).tensors.values())
    if name in ("llama", "qwen3_moe", "gpt_oss", "gemma4_moe"):
        with Watch(), torch.inference_mode():
            assert model(torch.zeros(1, 3, dtype=torch.int64, device="meta")).logits.is_meta


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_and_so_does_a_checkpoint_in_fp8(name, tmp_path):
    save_in_fp8(name, "channel", tmp_path)
    model, _ = loading.load(tmp_path, "meta", "float32", None)
    assert bytes_of(model) <= 1.15 * (tmp_path / "model.safetensors").stat().st_size
