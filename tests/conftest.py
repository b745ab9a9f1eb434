import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # they share the cores
    torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
if not torch.cuda.is_available():  # Triton reads this as it is imported
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite(
    "tests.ops.contract",
    "tests.ops.gradients",
    "tests.ops.linear",
    "tests.engine.local.draws",
    "tests.models",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    text = "the dtype that a model is loaded in by default, in place of this processor's fastest"
    parser.addoption("--default-dtype", choices=["float32", "bfloat16", "the-other"], help=text)


@pytest.fixture(scope="session", autouse=True)
def default_dtype(pytestconfig):
    """The options that give a command in another process the same default."""
    if not (name := pytestconfig.getoption("--default-dtype", None)):
        yield []
        return
    from pyuqfast.engine.device import Cpu

    if name == "the-other":
        is_float32 = Cpu(torch.device("cpu")).fastest_dtype() == torch.float32
        name = "bfloat16" if is_float32 else "float32"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cpu, "fastest_dtype", lambda _: getattr(torch, name))
        yield ["--dtype", name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny model and its tokenizer, saved."""
    from tests.models import brief_writer, tiny_tokenizer

    path = tmp_path_factory.mktemp("model")
    brief_writer(tiny_tokenizer()).save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return str(path)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in an empty folder. Returns its exit status, output and messages."""
    from pyuqfast.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["pyuqfast", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
