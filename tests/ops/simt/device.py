"""Builds the CUDA source against the simulator, and stands in for the native launch."""

import ctypes
import hashlib
import itertools
import math
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
ORDER = ["entropy", "argmax", "logsumexp", "target_rows", "path_offsets", "paths", "ensembles"]

ELEMENTS = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64]


class Described(ctypes.Structure):
    """The Tensor of tensor.h."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("device", "element", "dims")),
        *((name, ctypes.c_int64 * 64) for name in ("shape", "strides")),
    ]

    @classmethod
    def of(cls, t):
        return cls(t.data_ptr(), -1, ELEMENTS.index(t.dtype), t.dim(), tuple(t.shape), t.stride())


class SimulatorError(Exception):
    pass


def build(mutation=None):
    """`mutation` is (file, old text, new text). A build is reused until a source changes."""
    sources = [
        *HERE.glob("*.cpp"),
        *HERE.glob("*.h"),
        *(ROOT / "csrc").rglob("*.*"),
        Path(__file__),
    ]
    digest = hashlib.sha256(repr(mutation).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    library = ROOT / "build" / "simt" / f"{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            compile_in(Path(folder), mutation).replace(library)
    return library


def compile_in(folder, mutation):
    shutil.copytree(ROOT / "csrc", folder / "csrc")
    if mutation:
        name, old, new = mutation
        text = (folder / "csrc" / name).read_text()
        assert text.count(old) == 1, f"{name} no longer holds {old!r} exactly once"
        (folder / "csrc" / name).write_text(text.replace(old, new))
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden"]
    for arguments in (
        ["-Icsrc", "-fsanitize=thread", "-fno-threadsafe-statics", "-c", HERE / "entry.cpp"],
        ["-shared", "entry.o", HERE / "simulator.cpp", "-o", "simt.so"],
    ):
        subprocess.run([*compiler, *arguments], cwd=folder, check=True)
    return folder / "simt.so"


def extents(tensor):
    """The bytes that belong to a tensor: each row's, and not the gaps between the rows."""
    size = tensor.element_size()
    if tensor.is_contiguous():
        return [(tensor.data_ptr(), tensor.data_ptr() + tensor.numel() * size)]
    whole = tensor.stride(-1) == 1
    shape = tensor.shape[:-1] if whole else tensor.shape
    starts = [
        tensor.data_ptr() + size * sum(i * s for i, s in zip(index, tensor.stride(), strict=False))
        for index in itertools.product(*map(range, shape))
    ]
    return [(start, start + size * (tensor.shape[-1] if whole else 1)) for start in starts]


class Device:
    def __init__(self, mutation=None):
        self.seeds = itertools.count()
        self.library = ctypes.CDLL(str(build(mutation)))
        self.library.simt_workspace_size.restype = ctypes.c_int64
        self.library.simt_draw_workspace_size.restype = ctypes.c_int64
        for kernel in "logprobs", "gradient", "draw":
            getattr(self.library, f"simt_{kernel}").restype = ctypes.c_char_p

    def allow(self, tensors):
        """The next launch may touch only these, and has a schedule of its own."""
        given = [t for t in tensors if t is not None and t.numel()]
        ranges = torch.tensor(sorted({extent for tensor in given for extent in extents(tensor)}))
        self.library.simt_prepare(
            ctypes.c_uint64(next(self.seeds)),
            ctypes.c_void_p(ranges.data_ptr()),
            ctypes.c_int64(len(ranges)),
        )

    def draw(self, logits, rows, uniforms, tokens, temperature, top_p, top_k, workspace, stream):
        """Takes the arguments of `_C.draw`."""
        tensors = [logits, rows, uniforms, tokens.fill_(-12345)]
        described = (Described * 4)(*map(Described.of, tensors))
        size = self.library.simt_draw_workspace_size(described, ctypes.c_int64(len(rows)))
        workspace = torch.full((size,), math.pi, dtype=torch.float64)
        self.allow([*tensors, workspace])
        options = ctypes.c_double(temperature), ctypes.c_double(top_p), ctypes.c_int64(top_k)
        address = ctypes.c_void_p(workspace.data_ptr())
        if error := self.library.simt_draw(described, *options, address):
            raise SimulatorError(error.decode())

    def logprobs(self, logits, targets, logprobs, temperature, ignore_index, *stats, **named):
        """Takes the arguments of `_C.logprobs`."""
        named |= dict(zip(ORDER, stats, strict=False))
        tensors = [logits, targets, logprobs, *map(named.get, ORDER)]
        for name in {"entropy", "logsumexp", "paths", "ensembles"} & named.keys():
            named[name].fill_(12345.0)  # so that a result which is never written shows
        logprobs.fill_(12345.0)
        n_paths = named["paths"].numel() if "paths" in named else 0
        self._run(self.library.simt_logprobs, tensors, n_paths, temperature, ignore_index)

    def gradient(self, logits, targets, logit_grads, temperature, ignore_index, *grads):
        """Takes the arguments of `_C.gradient`."""
        tensors = [logits, targets, logit_grads.fill_(12345.0), *grads]
        self._run(self.library.simt_gradient, tensors, 0, temperature, ignore_index)

    def _run(self, kernel, tensors, n_paths, temperature, ignore_index):
        described = [None if tensor is None else Described.of(tensor) for tensor in tensors]
        pointers = [one and ctypes.addressof(one) for one in described]

        n_paths = ctypes.c_int64(n_paths)
        size = self.library.simt_workspace_size(ctypes.c_void_p(pointers[0]), n_paths)
        workspace = torch.full((size,), math.pi, dtype=torch.float64)
        self.allow([*tensors, workspace])
        error = kernel(
            (ctypes.c_void_p * len(pointers))(*pointers),
            ctypes.c_double(temperature),
            ctypes.c_int64(ignore_index),
            ctypes.c_void_p(workspace.data_ptr()),
        )
        if error:
            raise SimulatorError(error.decode())
