import re

import pytest

from pyuqfast.engine.kernels import checks, triton_tiles
from tests.engine.gpu import stand_ins

pytest.importorskip("triton")


def pytest_itemcollected(item):
    """On a GPU, these same tests run the real thing."""
    if stand_ins.ON_GPU and not re.search("compiles|budgets", item.nodeid):
        item.add_marker("cuda")
    # A fallback would hide a fault. And NumPy warns of the infinities that kernels rely on.
    item.add_marker(pytest.mark.filterwarnings("error:pyuqfast is not using"))
    item.add_marker(pytest.mark.filterwarnings("ignore:::triton"))
    item.add_marker(pytest.mark.filterwarnings("ignore:.* encountered in"))  # in rows of padding


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setattr(triton_tiles, "_MULTIPROCESSORS", 3)  # it takes a while over each program
    stand_ins.mend_the_interpreter(monkeypatch)


@pytest.fixture
def unchecked():
    """As if no kernel had met the device."""
    checks.passes.cache_clear()
    yield
    checks.passes.cache_clear()
