"""The instruction set is fixed for the life of a process, so each gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pyuqfast import build_info
from tests.models import long_but

INFO = build_info()


def python(*arguments, isa):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYUQFAST_CPU_ISA": isa},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


OTHER_BUILDS = [name for name in INFO["cpu_builds"] if name != INFO["cpu_build"]]


@pytest.mark.parametrize("build", long_but(["avx2"], OTHER_BUILDS))
def test_the_eight_bit_products_pass_in_every_other_build(build):
    run = python("-m", "pytest", "-q", "tests/engine/models/test_byte_products.py", isa=build)
    assert run.returncode == 0, run.stdout[-4000:]


@pytest.mark.long
@pytest.mark.parametrize("build", OTHER_BUILDS)
def test_the_kernels_pass_in_every_other_build(build):
    chosen = python("-c", "import pyuqfast; print(pyuqfast.build_info()['cpu_build'])", isa=build)
    assert chosen.stdout.strip() == build
    folders = ["tests/ops", "tests/engine/local", "tests/engine/models/test_kernels.py"]
    run = python(
        "-m", "pytest", "-q", *folders, "-m", "isa and not cuda", "-k", "not torch-", isa=build
    )
    assert run.returncode == 0, run.stdout[-4000:]


@pytest.mark.parametrize("isa", INFO["cpu_isas"])
def test_the_name_of_an_instruction_set_chooses_a_build_of_it(isa):
    chosen = python("-c", "import pyuqfast; print(pyuqfast.build_info()['cpu_isa'])", isa=isa)
    assert chosen.stdout.strip() == isa


def test_an_unknown_instruction_set_is_refused():
    run = python("-c", "import pyuqfast; pyuqfast.build_info()", isa="mmx")
    assert "PYUQFAST_CPU_ISA is 'mmx', and this processor offers only baseline" in run.stderr
