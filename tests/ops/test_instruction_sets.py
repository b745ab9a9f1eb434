"""The instruction set is fixed for the life of a process, so each gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pyuqfast import build_info

INFO = build_info()


def python(*arguments, isa):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYUQFAST_CPU_ISA": isa},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


@pytest.mark.long
@pytest.mark.parametrize("isa", [isa for isa in INFO["cpu_isas"] if isa != INFO["cpu_isa"]])
def test_the_kernels_pass_under_every_other_instruction_set(isa):
    chosen = python("-c", "import pyuqfast; print(pyuqfast.build_info()['cpu_isa'])", isa=isa)
    assert chosen.stdout.strip() == isa
    selection = ["tests/ops", "tests/engine/local", "-m", "isa and not cuda", "-k", "not torch-"]
    run = python("-m", "pytest", "-q", *selection, isa=isa)
    assert run.returncode == 0, run.stdout[-4000:]


def test_an_unknown_instruction_set_is_refused():
    run = python("-c", "import pyuqfast; pyuqfast.build_info()", isa="mmx")
    assert "PYUQFAST_CPU_ISA is 'mmx', and this processor offers only baseline" in run.stderr
