"""What takes a GPU's place: Triton's interpreter, and a recording in place of a CUDA graph."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pyuqfast import Engine
from pyuqfast.engine.device import Device
from pyuqfast.engine.kernels import operators
from pyuqfast.engine.local import graphs

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")  # tests/conftest.py then sets TRITON_INTERPRET


def mend_the_interpreter(monkeypatch):
    """It would multiply bfloat16 as integers, and its loop bounds need an older NumPy."""
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widened(x):
        if x.dtype != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    # It would also patch the language again for every tl.sum, which is most of its time.
    patch_language, done = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in done:
            done.update({function.__module__} & {"triton.language.standard"})
            return patch_language(function)
        return None

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest),
    )


def mutate(monkeypatch, folder, module, old, new):
    """Put kernels that are built from a changed source in the place of the module's own."""
    source = Path(module.__file__).read_text()
    assert source.count(old) == 1, f"{module.__name__} no longer holds {old!r} exactly once"
    (folder / "mutant.py").write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("mutant", folder / "mutant.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operators, "operator", lambda schema: lambda launch: launch)
        spec.loader.exec_module(mutant := importlib.util.module_from_spec(spec))
    for name in filter(lambda name: name.endswith("_kernel"), vars(mutant)):
        monkeypatch.setattr(module, name, getattr(mutant, name))


class Recording(TorchDispatchMode):
    """Like a graph, it keeps operators, scalars and tensors' addresses, and no Python."""

    def __init__(self, run, others):
        super().__init__()
        self.calls = []
        with self:
            run()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        self.calls.append((op, arguments, options or {}, result))
        return result

    def replay(self):
        fresh = {}
        for op, *given, result in self.calls:
            arguments, options = tree_map_only(torch.Tensor, lambda x: fresh.get(id(x), x), given)
            results = zip(tree_leaves(result), tree_leaves(op(*arguments, **options)), strict=True)
            fresh.update((id(old), new) for old, new in results if isinstance(old, torch.Tensor))


def use_graphs(monkeypatch):
    """Real ones on a GPU, and recordings elsewhere. Returns a list that grows with each replay."""
    if not ON_GPU:
        monkeypatch.setattr(Device, "has_graphs", True)
        monkeypatch.setattr(graphs, "capture", Recording)
    kind, replays = torch.cuda.CUDAGraph if ON_GPU else Recording, []
    replay = kind.replay
    monkeypatch.setattr(kind, "replay", lambda self: replays.append(self) or replay(self))
    return replays


def triton_engine(model, **options):
    engine = Engine(model.to(DEVICE), backend="shared", **options)
    engine._executor.route = "triton"
    return engine
