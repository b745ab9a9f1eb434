import warnings

import pytest

from pyuqfast import Engine


@pytest.fixture(params=["native", "torch", pytest.param("cuda", marks=pytest.mark.cuda)])
def make_engine(request):
    """Builds engines that run the CPU's kernels, torch's on the CPU, or on a GPU."""

    def make(model, **options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*plain backend")
            engine = Engine(model.cuda() if request.param == "cuda" else model, **options)
        engine._executor.route = "torch" if request.param == "torch" else None
        engine._executor.explain()  # which tries that route now
        return engine

    return make
