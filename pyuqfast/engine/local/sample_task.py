"""A request to sample, in progress."""

import contextlib
import itertools
import random
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from pyuqfast import _C
from pyuqfast.engine.local.drafts import Drafts
from pyuqfast.engine.local.readout import DRAWN, Draw, Readout, Values
from pyuqfast.engine.local.steering import SteeredDraw, Steering
from pyuqfast.engine.local.store import Lease
from pyuqfast.engine.local.tasks import Readings, Room, Task, reading_of
from pyuqfast.engine.requests import PathStart, Pause, Resume, SampleRequest
from pyuqfast.errors import InputError

_LEAST_GROWTH = 16  # A path is expected to add this many tokens, however long it already is.


class _Path:
    __slots__ = (
        "drawn", "has_ended", "may_stop", "number", "quantiles", "steering", "stem", "stream",
        "tip", "told", "watched",
    )  # fmt: skip

    def __init__(self, number: int, start: PathStart) -> None:
        self.number = number
        self.stem = start.stem
        self.may_stop = start.may_stop
        self.stream = random.Random(start.seed)
        self.tip = -1  # This is its last node in the tree.
        self.watched = False  # Whether it pauses after its next token.
        self.has_ended = False
        self.steering = Steering(None, None)
        self.drawn: list[int] = []
        self.quantiles: list[float] = []  # One for each draw so far, and for some to come.
        self.told = 0  # The drafter has seen this many of its draws.
        for _ in range(start.draws_used):
            self.stream.random()

    def quantile(self, depth: int = 0) -> float:
        """Return the random number for the draw that comes after `depth` more tokens."""
        index = len(self.drawn) + depth
        while index >= len(self.quantiles):
            self.quantiles.append(self.stream.random())
        return self.quantiles[index]


class SampleTask(Task):
    def __init__(self, request: SampleRequest) -> None:
        self._request = request
        self._all = self._growing = list(itertools.starmap(_Path, enumerate(request.starts)))
        self.paths = len(self._all)
        self._drafter: _C.Drafter | None = None  # made when a step first has rows to spare
        self._drafts: Drafts | None = None  # of the step that is under way
        # That step's draws which are yet to be taken in: their paths and values, by depth.
        self._levels: deque[tuple[list[_Path], Values]] = deque()
        self._is_steered = bool(request.grammar) or request.sampling.has_penalties
        if self._is_steered:
            guide = request.grammar.start() if request.grammar else None
            counts = request.sampling.has_penalties
            for path, start in zip(self._all, request.starts, strict=True):
                path.steering = Steering(guide, Counter(start.written) if counts else None)

    def begin(self, lease: Lease, prefix: int, readings: Readings | None) -> None:
        self._lease = lease
        self._readings = readings if self._request.stats_follow else None
        sampling = self._request.sampling
        with_stats = self._readings is not None
        self._free_draw = Draw(
            sampling.temperature, sampling.top_p, sampling.top_k or 0, with_stats
        )
        # A path that has written nothing but white space may not stop.
        self._barred_draw = replace(self._free_draw, barred=tuple(sorted(self._request.stop)))
        self._drafts = None
        for path in self._growing:
            path.tip = lease.extend(prefix, [*path.stem, *path.drawn])

    def known_tokens(self) -> int:
        return sum(len(path.stem) + len(path.drawn) for path in self._growing)

    def growth(self, typical_path: float) -> float:
        limit = self._request.limit
        lengths = (len(path.drawn) for path in self._growing)
        return sum(min(max(typical_path - n, _LEAST_GROWTH), limit - n) for n in lengths)

    def request(self, readout: Readout, room: Room) -> None:
        stepping = self._growing[: room.paths]
        barred = [path for path in stepping if not path.may_stop]
        free = [path for path in stepping if path.may_stop]
        spare_rows = int(room.drafts_per_path * len(stepping) + 1e-6)
        if free and spare_rows and not self._drafts:
            self._drafts = self._draft(free, spare_rows, room.least_draft)
        self._stepping: list[_Path] = []  # This has the path of each of the step's reads.
        self._draw_at_tips(readout, barred, self._barred_draw)
        if self._drafts is None:
            self._draw_at_tips(readout, free, self._free_draw)
        else:
            owners = [free[i] for i in self._drafts.paths]
            quantiles = map(_Path.quantile, owners, self._drafts.depths)
            states = self._steer_drafts(self._drafts, owners) if self._is_steered else []
            self._add(readout, self._free_draw, self._drafts.nodes, quantiles, states)
            readout.drafting.append(len(readout) - 1)
            self._stepping += owners

    def _draw_at_tips(self, readout: Readout, paths: list[_Path], draw: Draw) -> None:
        if not paths:
            return
        last = self._request.limit - 1
        numbered = enumerate(paths, len(readout))
        readout.continued += [read for read, path in numbered if len(path.drawn) < last]
        tips = [path.tip for path in paths]
        states = (path.steering for path in paths)
        self._add(readout, draw, tips, map(_Path.quantile, paths), states)
        self._stepping += paths

    def _add(
        self,
        readout: Readout,
        draw: Draw,
        nodes: Sequence[int],
        quantiles: Iterable[float],
        states: Iterable[Steering],
    ) -> None:
        if not self._is_steered:
            readout.add(draw, nodes, quantiles)
            return
        sampling = self._request.sampling
        first = len(readout.steered)
        readout.steered += zip(quantiles, states, strict=True)
        penalties = sampling.presence_penalty, sampling.frequency_penalty
        kind = SteeredDraw(draw, bool(self._request.grammar), penalties, readout.steered)
        readout.add(kind, nodes, range(first, len(readout.steered)))

    @staticmethod
    def _steer_drafts(drafts: Drafts, owners: list[_Path]) -> list[Steering]:
        states: list[Steering] = []
        for owner, parent, token in zip(owners, drafts.parents, drafts.tokens, strict=True):
            state = owner.steering if parent < 0 else states[parent]
            with contextlib.suppress(InputError):  # it comes again if the path takes that token
                state = state if parent < 0 else state.after(token)
            states.append(state)
        return states

    def _draft(self, paths: list[_Path], count: int, least: float) -> Drafts | None:
        request = self._request
        if self._drafter is None:
            self._drafter = _C.Drafter(request.prefix, len(self._all), [*request.stop])
            self._drafter.extend([path.stem for path in self._all])
        self._drafter.extend([path.drawn[path.told :] for path in self._all])
        for path in self._all:
            path.told = len(path.drawn)
        if not self._drafter.is_hitting():
            return None
        numbers = [path.number for path in paths]
        tips = [path.tip for path in paths]
        depths = [request.limit - len(path.drawn) - 1 for path in paths]
        drafts = Drafts(*self._drafter.draft(self._lease.tree, numbers, tips, depths, count, least))
        self._lease.drafted += drafts.nodes
        return drafts

    def advance(self, values: Values) -> object:
        paths = self._stepping
        drafts = self._drafts
        self._drafts = None
        if drafts is None:
            self._levels.append((paths, values))
        else:
            first = len(paths) - len(drafts.nodes)  # the barred paths' draws come before
            for depth, kept in enumerate(drafts.kept(values[first:, DRAWN].astype(int).tolist())):
                rows = [*range(0 if depth else first), *(first + row for row in kept)]
                self._levels.append(([paths[row] for row in rows], values[rows]))
        return self._take_in()

    def resume(self, orders: Resume) -> object:
        for number in orders.watch:
            self._all[number].watched = True
        self._end([self._all[number] for number in orders.end])
        return self._take_in()

    def _take_in(self) -> object:
        """Add one token to each path at a time, so that drafts do not change what the job sees."""
        while self._levels or self._queue_forced_tokens():
            paths, values = self._levels.popleft()
            if any(path.has_ended for path in paths):
                rows = [row for row, path in enumerate(paths) if not path.has_ended]
                paths = [paths[row] for row in rows]
                values = values[rows]
            if paused := self._append(paths, values):
                return Pause(paused)
        self._lease.drop_drafts()
        return None if self._growing else [path.drawn for path in self._all]

    def _queue_forced_tokens(self) -> bool:
        """A token that the grammar forces needs no step. It is forwarded with the next draw."""
        if not self._request.grammar:
            return False
        guides = ((path, path.steering.guide) for path in self._growing)
        forced = {path: guide.forced[0] for path, guide in guides if guide and guide.forced}
        if forced:
            values = np.zeros((len(forced), 4))
            values[:, DRAWN] = [*forced.values()]
            self._levels.append(([*forced], values))
        return bool(forced)

    def _append(self, paths: list[_Path], values: Values) -> dict[int, list[int]]:
        """Return the paths that pause. This runs for every token, so its loops are kept short."""
        request = self._request
        tokens = values[:, DRAWN].astype(int).tolist()
        tips = [path.tip for path in paths]
        paused = {}
        ended = []
        if self._readings is not None:
            self._readings.update(zip(zip(tips, tokens), map(reading_of, values.tolist())))  # noqa: B905
        stop = request.stop
        limit = request.limit
        pause_after = request.pause_after
        for path, token, tip in zip(paths, tokens, self._lease.step(tips, tokens), strict=True):
            path.drawn.append(token)
            path.tip = tip
            if token in stop or len(path.drawn) == limit:
                ended.append(path)
            elif path.watched or (pause_after and pause_after[token]):
                paused[path.number] = path.drawn
                path.watched = False
            if not path.may_stop:
                path.may_stop = not request.blank[token]
        self._end(ended)
        if self._is_steered:
            for path in paths:
                if not path.has_ended:
                    path.steering = path.steering.after(path.drawn[-1])
        return paused

    def _end(self, paths: list[_Path]) -> None:
        for path in paths:
            path.has_ended = True
        if paths:
            self._growing = [path for path in self._growing if not path.has_ended]
            self.paths = len(self._growing)
