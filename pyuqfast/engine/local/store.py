"""What outlives a call: one token tree, one KV pool, and the prompts that stay cached in them."""

import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from pyuqfast._C import TokenTree
from pyuqfast.engine.local.gallery import Gallery
from pyuqfast.engine.models.pool import KVPool
from pyuqfast.engine.models.taps import Taps
from pyuqfast.engine.seeing import has_images

_OPENING_TOKENS = 48  # fewer are forwarded in the time that a checksum of the weights takes
_MOST_OPENINGS = 1024
_IDLE_SECONDS = 60.0


class Lease:
    """Keeps the nodes that one job touches alive until the job ends."""

    def __init__(self, tree: TokenTree, root: int, gallery: Gallery | None = None) -> None:
        self.tree = tree
        self._gallery = gallery
        self.root = root
        self.size = 0  # the nodes that it has added to the tree
        self.held: list[int] = []
        self.drafted: list[int] = []  # held for one step

    def walk(self, node: int, tokens: Sequence[int]) -> list[int]:
        """Return `node`, and each node on the way that `tokens` lead from it."""
        before = len(self.tree)
        nodes = self.tree.walk(node, tokens)
        self.size += len(self.tree) - before
        self.held.append(nodes[-1])
        return nodes

    def extend(self, node: int, tokens: Sequence[int]) -> int:
        return self.walk(node, tokens)[-1]

    def enter(self, prefix: Sequence[int]) -> int:
        """Return the prefix's last node, where its paths will start."""
        node = self.root
        stretches: Iterable[tuple[Sequence[int], int | None]] = [(prefix, None)]
        if self._gallery and has_images(prefix):
            stretches = self._gallery.stretches(prefix)
        for stretch, shift in stretches:
            node = self.extend(node, stretch)
            if shift is not None:
                self.tree.set_shift(node, shift)
        if prefix:
            self.tree.pin(node)
        return node

    def step(self, nodes: list[int], tokens: Sequence[int]) -> list[int]:
        """Extend each node by its token."""
        children = self.tree.step(nodes, tokens)
        # The tree's size would not show a child that was drafted or drawn ahead.
        self.size += len(set(children))
        self.held += children
        return children

    def drop_drafts(self) -> None:
        """Remove from the tree the drafted nodes that no path has kept."""
        if self.drafted:
            self.tree.release(self.drafted)
            self.drafted.clear()


class Store:
    """The prefix cache is up to `capacity` nodes that are held after their jobs have ended.

    They all lie under one root, and were computed by the model in one state.
    """

    def __init__(self, capacity: int, taps: Taps | None = None) -> None:
        self.capacity = capacity
        self.taps = taps
        self.tree = TokenTree()
        self.pool = KVPool(self.tree)
        store = weakref.proxy(self)  # so that a store which is dropped is freed at once
        self.gallery = Gallery(self.tree, lambda: store.forget())
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._root = self.tree.new_root()
        self._model_state: Hashable = None
        self._openings: OrderedDict[tuple[int, ...], None] = OrderedDict()  # of finished prompts
        self._abandoned: deque[Lease] = deque()
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()
        self._leases: set[Lease] = set()
        self._last_call = 0.0
        self._watcher: threading.Thread | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the store for a step. The turnstile keeps a thread from taking step after step."""
        with self._turnstile:
            self._lock.acquire()
        try:
            self.pool.follow_last_step()
            yield
        finally:
            self._lock.release()

    def has_seen(self, prefix: Sequence[int]) -> bool:
        """Whether an earlier prompt began like this one, so that caching it is likely to pay."""
        return tuple(prefix[:_OPENING_TOKENS]) in self._openings

    def root_for(self, model_state: Hashable) -> int:
        if model_state != self._model_state:
            self.forget()
            self._model_state = model_state
        return self._root

    def lease(self, root: int) -> Lease:
        lease = Lease(self.tree, root, self.gallery)
        self._leases.add(lease)
        return lease

    def release(self, lease: Lease) -> None:
        lease.drop_drafts()
        self.tree.release(lease.held)
        lease.held.clear()
        self._leases.discard(lease)

    def remember(self, lease: Lease, prompt: int) -> list[int]:
        """Cache the prompt that ends at this node, and return all its nodes."""
        lineage = nodes = self.tree.lineage(prompt)
        if len(nodes) >= _OPENING_TOKENS:
            opening = tuple(self.tree.tokens(nodes[:_OPENING_TOKENS]))
            self._openings[opening] = None
            self._openings.move_to_end(opening)
            if len(self._openings) > _MOST_OPENINGS:
                self._openings.popitem(last=False)
        if lease.root != self._root:
            return lineage
        nodes = nodes[: self.capacity]
        self.tree.hold([node for node in nodes if node not in self.cached])
        for node in reversed(nodes):  # so that a node is always evicted before its ancestors
            self.cached.pop(node, None)
            self.cached[node] = None
        self._evict(self.capacity)
        return lineage

    def forget(self) -> None:
        """Share nothing that has been computed so far with any later job."""
        self._evict(0)
        self._root = self.tree.new_root()

    def _evict(self, keep: int) -> None:
        self.tree.release([self.cached.popitem(False)[0] for _ in range(len(self.cached) - keep)])

    def end_call(self, leases: list[Lease]) -> None:
        """The garbage collector may call this during a step, so it never waits for the lock."""
        self._abandoned += leases
        if self._lock.acquire(blocking=False):
            try:
                while self._abandoned:
                    self.release(self._abandoned.pop())
                if self.pool.is_too_large_to_idle():
                    self._give_back_memory()
            finally:
                self._lock.release()

    def _give_back_memory(self) -> None:
        """Shrink the pool. A GPU's waits until it is idle, since moving it costs its graphs."""
        if self.pool.is_on_host:
            self.compact()
            return
        self._last_call = time.monotonic()
        if not (self._watcher and self._watcher.is_alive()):
            arguments = [weakref.ref(self)]
            self._watcher = threading.Thread(target=_shrink_when_idle, args=arguments, daemon=True)
            self._watcher.start()

    def seconds_until_idle(self) -> float:
        return self._last_call + _IDLE_SECONDS - time.monotonic()

    def shrink(self) -> None:
        with self.locked():
            self.compact()

    def compact(self) -> None:
        """Shrink the tree and the pool to the cached nodes, unless a job is in flight."""
        if not self._leases:
            renamed = {old: new for new, old in enumerate(self.tree.compact())}
            self.cached = OrderedDict.fromkeys(map(renamed.__getitem__, self.cached))
            self.pool.keep_only(list(renamed))


def _shrink_when_idle(reference: weakref.ref[Store]) -> None:
    """It holds the store only while it looks, so that a scorer which is dropped is freed."""
    while (store := reference()) and (seconds := store.seconds_until_idle()) > 0:
        del store
        time.sleep(seconds)
    if store:
        store.shrink()
