"""A checkpoint's safetensors files, read without transformers."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, cached_files

_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


def slices(name: str, hub: dict[str, Any], backend: str) -> dict[str, Any]:
    """Return a checkpoint's tensors, each read once it is indexed. There may be none."""
    opened = _opened(name, hub, backend)
    return {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118


def mapped(name: str, hub: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's tensors where they lie in its files."""
    opened = _opened(name, hub, "mmap")
    return {key: file.get_tensor(key) for file in opened for key in file.keys()}  # noqa: SIM118


def _opened(name: str, hub: dict[str, Any], backend: str) -> list[Any]:
    optional = hub | {"_raise_exceptions_for_missing_entries": False}
    files: Any = [cached_file(name, SAFE_WEIGHTS_NAME, **optional)]
    if not files[0] and (index := cached_file(name, SAFE_WEIGHTS_INDEX_NAME, **optional)):
        parts = json.loads(Path(index).read_bytes())["weight_map"].values()
        files = cached_files(name, sorted(set(parts)), **hub)
    return [safe_open(file, "pt", backend=backend) for file in files if file]


@contextmanager
def read_in_turn() -> Iterator[None]:
    """transformers would read every tensor ahead, and has no argument that says otherwise."""
    is_set = _IN_TURN in os.environ
    os.environ.setdefault(_IN_TURN, "1")
    try:
        yield
    finally:
        if not is_set:
            os.environ.pop(_IN_TURN, None)
