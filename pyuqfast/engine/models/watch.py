"""All that watches a model for changes. The rest of the engine need not know whose the model is."""

import zlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from pyuqfast.engine.models.mapped_files import MappedFiles
from pyuqfast.engine.models.snapshot import Snapshot
from pyuqfast.engine.models.stored import ORIGIN
from pyuqfast.engine.models.view import OURS

_WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)


class Watch:
    """A model that we loaded `is_ours`: nobody else can reach it, so it never changes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.is_ours = vars(model).get(OURS, False)
        self._snapshot: Snapshot | None = None
        self._files: MappedFiles | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None, "_files": None}

    def snapshot(self) -> Snapshot:
        """The same object for as long as nothing but the weights' values changes."""
        if self._snapshot is None or not (self.is_ours or self._snapshot.is_current()):
            self._snapshot = Snapshot(self._model)
            origin = vars(self._model).get(ORIGIN)
            tensors = [*self._snapshot.tensors, *(origin.tensors if origin else ())]
            self._files = MappedFiles(tensors, self._files)
        self.check_files()
        return self._snapshot

    def check_files(self) -> None:
        """Raise ModelError if a file that holds the weights has been written over."""
        if self._files:
            self._files.check()

    def state(self, *, reads_weights: bool) -> tuple[Hashable, ...]:
        """Return a value that changes with the model. `reads_weights` adds one more item.

        Version counters miss a write through ``.data``, as PEFT's merge makes. That shows only in
        the weights, and reading them all takes about as long as decoding one token.
        """
        snapshot = self.snapshot()
        if self.is_ours:
            return (snapshot,)
        return snapshot, snapshot.writes(), *([_checksum(snapshot)] if reads_weights else [])

    def for_the_prefix_cache(self, is_likely_to_gain: bool) -> Hashable | None:
        """The state that cached prompts must share, or None if it is not worth finding out."""
        return self.state(reads_weights=True) if self.is_ours or is_likely_to_gain else None

    def storages(self) -> list[Any]:
        """Hold these during a call: kernels have their addresses, and a user may cast the model."""
        tensors = self._snapshot.tensors if self._snapshot and not self.is_ours else []
        return [*map(Tensor.untyped_storage, tensors)]


def _checksum(snapshot: Snapshot) -> int:
    tensors = [x for x in snapshot.tensors if x.numel() and not x.is_meta]
    sums = [_bit_sums(tensor).to(tensors[0].device) for tensor in tensors]
    return zlib.crc32(torch.cat(sums).cpu().numpy().data) if sums else 0


def _bit_sums(tensor: Tensor) -> Tensor:
    """Exact, so the smallest change shows. By rows and by columns, so a new order does too."""
    rows = tensor.detach().reshape(-1, tensor.shape[-1] if tensor.dim() else 1).contiguous()
    size = tensor.element_size()
    start_and_length = rows.storage_offset() * size | rows.shape[1] * size
    word = next(word for word in _WORDS if start_and_length % word.itemsize == 0)
    words = rows.view(word)
    return torch.cat((words.sum(1), words.sum(0)))
