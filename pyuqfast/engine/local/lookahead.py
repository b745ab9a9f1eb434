"""Keeps a GPU at work while the host takes in a step's results.

The drawn tokens go through the trunk before the host has seen them. Each gets a node under a
provisional token, which is renamed once the draw is known. A path that goes on then finds its new
node forwarded, and a path that has ended has wasted one row.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from pyuqfast.engine.local.readout import DRAWN, Readout, Results, Values
from pyuqfast.engine.local.shared import SharedBackend
from pyuqfast.engine.local.store import Store


class Lookahead:
    def __init__(self, backend: SharedBackend, store: Store) -> None:
        self._backend = backend
        self._store = store
        self._is_ahead = False  # the last step forwarded its draws

    @contextmanager
    def step(self) -> Iterator[None]:
        """Holds the provisional nodes until the paths have taken them over."""
        self._lease = self._store.lease(-1)
        self._put_off: list[int] = []
        try:
            yield
        finally:
            self._store.release(self._lease)

    def puts_off(self, readout: Readout, start: int) -> bool:
        """Take back the reads from `start` on, if they would need a pass of their own.

        Their nodes then join the pass of the drawn tokens, and their task asks again next step.
        """
        if not self._is_ahead:
            return False
        nodes = readout.nodes[start:]
        missing = [
            n for n, has in zip(nodes, self._store.tree.has_hidden(nodes), strict=True) if not has
        ]
        if missing:
            self._put_off += missing
            readout.truncate(start)
        return bool(missing)

    def start_next_pass(self, readout: Readout, results: Results) -> None:
        """Forward the drawn tokens, without waiting to learn them."""
        # With drafts, only the host can tell which of the draws the paths go on from.
        room = self._backend.pass_tokens if self._backend.runs_ahead and not readout.drafting else 0
        self._reads = np.array(readout.continued[:room], np.int64)
        parents = [readout.nodes[read] for read in self._reads.tolist()]
        provisional = range(-1, -1 - len(parents), -1)  # No real token is negative.
        self._nodes = self._lease.step(parents, provisional)
        self._is_ahead = False
        drawn = None
        places: dict[int, int] = {}
        if self._nodes:
            drawn, among_them = results.on_device(self._reads, DRAWN)
            places = dict(zip(self._nodes, among_them.tolist(), strict=True))
        self._backend.forward([*self._nodes, *dict.fromkeys(self._put_off)], drawn, places)

    def learn_draws(self, values: Values) -> None:
        self._store.tree.rename(self._nodes, values[self._reads, DRAWN].astype(np.int64).tolist())
        self._is_ahead = bool(self._nodes)
