"""Forwards the token tree in runs, each from a checkpoint. Runs of one step share a pass."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pyuqfast.engine.kernels.transfer import to_device, upload
from pyuqfast.engine.local.backend import Arrays, Chunk
from pyuqfast.engine.local.cached import caches, time_steps
from pyuqfast.engine.local.cached.checkpoints import Checkpoint, Checkpoints
from pyuqfast.engine.local.plain import PlainBackend
from pyuqfast.engine.local.store import Store
from pyuqfast.engine.models import head, image_rows, linear
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.pool import HIDDEN_ROWS, TAPPED
from pyuqfast.engine.models.taps import Recorder
from pyuqfast.engine.models.view import view_of

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
_ROOT = -1
_NO_WINDOW = 1 << 30
_PASS_TOKENS = 1024
_ANSWER_TOKENS = 16  # within so many of a run's end, each node that is read gets a checkpoint
_LASTING_RUN = 8  # tokens
_CHECKPOINTS_PER_PATH = 8


@dataclass
class Abilities:
    """What the load-time trial has learnt of a model's cache."""

    pads: bool  # sequences of different lengths can share a pass
    takes_runs: bool  # it can go on from its cache by several tokens at once
    head_is_data: bool
    stray_windows: list[str]  # settings of its config that only its cache would heed
    state_bytes: int = 0  # of one sequence, but for its keys and values
    token_bytes: int = 0  # of one token's keys and values


class _Run(NamedTuple):
    """Nodes to forward, up to a fork or a leaf."""

    start: Checkpoint | None
    nodes: list[int]
    stops: dict[int, bool]  # those that need a checkpoint, and whether it should last

    @property
    def next_stop(self) -> int:
        return next(i for i, node in enumerate(self.nodes, 1) if node in self.stops)


class _Live(NamedTuple):
    """The cache that the last pass left. A step of sampling goes on with it as it is."""

    cache: Any
    parts: caches.Parts
    rows: list[Checkpoint]


class CachedBackend:
    """`most_bytes` bounds the checkpoints, and again the keys and values of one pass."""

    def __init__(
        self, model: ModelInfo, store: Store, abilities: Abilities, most_bytes: int
    ) -> None:
        self._model = model
        self._tree = store.tree
        self._gallery = store.gallery
        self._pool = store.pool
        self._abilities = abilities
        self.pass_tokens = _PASS_TOKENS
        self.incremental = model.fixed_rope_length is None
        each = _CHECKPOINTS_PER_PATH * abilities.state_bytes
        self.most_paths = max(most_bytes // max(each, 1), 16)
        self._most_tokens = most_bytes // max(abilities.token_bytes, 1)
        self._checkpoints = Checkpoints(store.tree, abilities.state_bytes, most_bytes)
        self._live: _Live | None = None
        self._plain = PlainBackend(model, store, marks=False)
        self._view = view_of(model.module, **dict.fromkeys(abilities.stray_windows, _NO_WINDOW))
        native = model.hardware.route == "native" and model.dtype in linear.NATIVE_DTYPES
        self.head = head.describe(self._view, native) if abilities.head_is_data else None
        self._tap = head.detach(self._view) if self.head else None
        self.parts = {"attention": "the model's own"}
        if native:
            self.parts["linear"] = linear.use_native_kernel(self._view.modules())
        with model.inference():
            time_steps.limit_in_every_pass(self._view.modules())
        self._taps = store.taps
        self._recorder = Recorder(store.taps.layers if store.taps else (), self._view)
        self._cache_name = ""

    def row_keys(self, nodes: list[int], ends: list[int]) -> Sequence[Hashable]:
        """Key each row by its node, or past a fixed RoPE's length as the plain backend does."""
        if (limit := self._model.fixed_rope_length) is None:
            return nodes
        rows = zip(nodes, ends, self._tree.positions(ends), strict=True)
        return [node if position < limit else (node, end) for node, end, position in rows]

    def chunks(self, keys: list[Any]) -> Iterator[Chunk]:
        if beyond := [key for key in keys if isinstance(key, tuple)]:
            warnings.warn(
                f"{self._model.name}'s RoPE changes beyond {self._model.fixed_rope_length:,} "
                "tokens, so longer sequences take the slower plain backend.",
                stacklevel=1,
            )
            yield from self._plain.chunks(beyond)
        nodes = [key for key in keys if isinstance(key, int)]
        known = self._tree.has_hidden(nodes) if self.head else [False] * len(nodes)
        for read, logits in self._forward([n for n, k in zip(nodes, known, strict=True) if not k]):
            if read and not self.head:
                yield Chunk(read, functools.partial(self._uploaded, logits))
        if not self.head:
            return
        for start in range(0, len(nodes), self._model.max_logit_rows):
            some = nodes[start : start + self._model.max_logit_rows]
            yield Chunk(some, functools.partial(self._hidden, some), self.head)

    def _uploaded(self, logits: Tensor, arrays: Arrays) -> tuple[Tensor, list[Tensor]]:
        return logits, upload(arrays, self._model.device)

    def _hidden(self, nodes: list[int], arrays: Arrays) -> tuple[Tensor, list[Tensor]]:
        slots, *tensors = upload([np.array(nodes), *arrays], self._model.device)
        return self._pool.layers[HIDDEN_ROWS][0, 0].index_select(0, slots), tensors

    # Which nodes go into which pass

    def _forward(self, wanted: list[int]) -> Iterator[tuple[list[int], Any]]:
        """Yield each pass's wanted nodes, and their logits if the head cannot run apart."""
        children, starts = self._branches(wanted)
        is_wanted = set(wanted)

        def runs_from(node: int, start: Checkpoint | None) -> list[_Run]:
            return [
                self._run(start, first, children, is_wanted) for first in children.pop(node, ())
            ]

        waiting = [run for node, start in starts.items() for run in runs_from(node, start)]
        while waiting:
            batch, count = self._next_batch(waiting)
            waiting = [run for run in waiting if not any(run is other for other in batch)]
            read = [n for run in batch for n in run.nodes[:count] if n in is_wanted]
            ends, logits = self._pass(batch, count, set(read), {run.start for run in waiting})
            yield read, logits
            going_on = []  # they go first, so that few checkpoints wait at once
            for run, end in zip(batch, ends, strict=True):
                rest = run._replace(start=end, nodes=run.nodes[count:])
                going_on += [rest] if rest.nodes else runs_from(end.node, end)
            waiting[:0] = going_on
            self._checkpoints.trim()

    def _branches(self, wanted: list[int]) -> tuple[dict[int, list[int]], dict[int, Any]]:
        """Find the ways from the nearest checkpoints: each node's children, and the starts."""
        children = defaultdict(list)
        starts = {}
        seen = set()
        for node in wanted:
            lineage = self._tree.lineage(node)
            while lineage and (node := lineage.pop()) not in seen:
                seen.add(node)
                parent = lineage[-1] if lineage else _ROOT
                children[parent].append(node)
                if (start := self._checkpoints.at(parent)) or not lineage:
                    starts[parent] = start
                    break
        return dict(children), starts

    def _run(
        self, start: Checkpoint | None, first: int, children: dict[int, list[int]], read: set[int]
    ) -> _Run:
        nodes = [first]
        while len(children.get(nodes[-1], ())) == 1:
            nodes += children.pop(nodes[-1])
        last = len(nodes) - 1
        known = sum(self._tree.has_keys(nodes))
        places = {i for i in range(max(last - _ANSWER_TOKENS, 0), last) if nodes[i] in read}
        # Where it leaves a sequence that was forwarded before, others may well leave it too.
        places |= {last, known - 1 if known >= _LASTING_RUN else last}
        stops = {}
        previous = -1 if start else -_LASTING_RUN
        for place in sorted(places):
            stops[nodes[place]] = place - previous >= _LASTING_RUN
            previous = place
        return _Run(start, nodes, stops)

    def _next_batch(self, waiting: list[_Run]) -> tuple[list[_Run], int]:
        """Choose runs for a pass, and the number of tokens by which all of them advance."""
        first = waiting[0]
        batch: list[_Run] = []
        longest = 0
        if first.start is None:
            count = first.next_stop
            return [first], min(count, self.pass_tokens) if self._abilities.takes_runs else count
        for run in waiting:
            if run.start and (self._abilities.pads or run.start.length == first.start.length):
                longest = max(longest, run.start.length)
                full = len(batch) == self.most_paths or longest * len(batch) > self._most_tokens
                if full:
                    break
                batch.append(run)
        most = max(self.pass_tokens // len(batch), 1) if self._abilities.takes_runs else 1
        return batch, min(most, *(run.next_stop for run in batch))

    # One pass

    def _pass(
        self, batch: list[_Run], count: int, read: set[int], needed: set[Checkpoint | None]
    ) -> tuple[list[Checkpoint], Any]:
        """Forward `count` tokens of each run. Other runs will start from those `needed`."""
        tree = self._tree
        device = self._model.device
        nodes = [node for run in batch for node in run.nodes[:count]]
        lengths = np.array([run.start.length if run.start else 0 for run in batch])
        is_read = np.array([node in read for node in nodes]).reshape(-1, count)
        rows, places = np.nonzero(is_read)
        ids, shifted, images = self._gallery.tokens(nodes, device)
        columns = np.array([ids, shifted, tree.positions(nodes), nodes]).reshape(4, -1, count)
        (tokens, rotary_positions, positions, slots), which = upload(
            [columns, np.array([rows, places - count])], device
        )

        options: dict[str, Any] = {
            "position_ids": rotary_positions,
            "cache_position": positions[lengths.argmax()],
        }
        options["logits_to_keep"] = count - int(places.min(initial=count - 1))
        options = {name: value for name, value in options.items() if name in self._model.keywords}
        if lengths.min() < lengths.max() and self._pool.layers.keys() - {HIDDEN_ROWS, TAPPED}:
            is_real = np.arange(lengths.max() + count) >= (lengths.max() - lengths)[:, None]
            options["attention_mask"] = to_device(is_real, device)
        cache = self._cache_for([run.start for run in batch], needed)
        if cache is not None:
            options[self._cache_name] = cache
        with image_rows.given_to(self._view, images):
            output = self._view(input_ids=tokens, use_cache=True, return_dict=True, **options)

        self._cache_name = next((name for name in _CACHE_NAMES if output.get(name) is not None), "")
        parts = caches.Parts(output[self._cache_name], len(batch))
        parts.store(self._pool, slots)
        if self._taps:
            self._taps.store(self._recorder.take(), self._pool, slots)
        self._checkpoints.forget(
            [n for n, has in zip(nodes, tree.has_keys(nodes), strict=True) if not has]
        )
        tree.mark_forwarded(nodes, False)
        ends = []
        for run, length in zip(batch, (lengths + count).tolist(), strict=True):
            last = run.nodes[count - 1]
            is_lasting = run.stops.get(last, False)
            ends.append(self._checkpoints.add(last, length, run.start, lasting=is_lasting))
        self._live = _Live(output[self._cache_name], parts, ends)
        if not self._tap:
            return ends, output.logits.to(device)[which[0], which[1]]
        hidden = self._tap.take()[which[0], which[1]]
        kept = self._pool.layer(HIDDEN_ROWS, 1, hidden.shape[-1], hidden)
        kept[0, 0].index_copy_(0, slots[which[0], which[1]], hidden)
        tree.mark_forwarded([node for node in nodes if node in read], True)
        return ends, None

    def _cache_for(self, starts: list[Checkpoint | None], needed: set[Checkpoint | None]) -> Any:
        live = self._live
        self._live = None
        goes_on = live is not None and live.rows == starts
        if live:
            for i, row in enumerate(live.rows):
                if not goes_on or row in needed or self._checkpoints.is_worth_copying(row):
                    self._checkpoints.fill(row, live.parts.skeleton, live.parts.row(i))
                else:
                    self._checkpoints.forget([row.node])
            if goes_on:
                return live.cache
        if not (rows := [start for start in starts if start]):
            return None
        del live  # before its successor is allocated
        longest = max(rows, key=lambda row: row.length)
        lineages = (np.array(self._tree.lineage(row.node)) for row in rows)
        # Padding repeats the last token: an unwritten slot may hold NaN, which no mask removes.
        slots = [np.append(np.full(longest.length - len(x), x[-1]), x) for x in lineages]
        tensors = [row.tensors or [] for row in rows]
        return caches.joined(
            longest.skeleton, tensors, self._pool, to_device(slots, self._model.device)
        )

    def last_cache(self) -> caches.Parts:
        """Return the cache of the last pass, which the load-time trial examines."""
        assert self._live
        return self._live.parts
