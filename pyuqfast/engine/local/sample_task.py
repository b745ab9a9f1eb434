"""A request to sample, in progress."""

import contextlib
import itertools
import random
from collections import Counter, deque
from collections.abc import Iterable, Sequence

import numpy as np

from pyuqfast import _C
from pyuqfast.engine.local.drafts import Drafts
from pyuqfast.engine.local.readout import DRAWN, Draw, Readout, Values
from pyuqfast.engine.local.steering import SteeredDraw, Steering
from pyuqfast.engine.local.store import Lease
from pyuqfast.engine.local.tasks import Readings, Room, Task, reading_of
from pyuqfast.engine.requests import PathStart, Pause, Resume, SampleRequest
from pyuqfast.errors import InputError

_LEAST_GROWTH = 16  # tokens that a path is expected to add, however long it already is


class _Path:
    __slots__ = (
        "drawn", "has_ended", "may_stop", "number", "quantiles", "steering", "stem", "stream",
        "tip", "told", "watched",
    )  # fmt: skip

    def __init__(self, number: int, start: PathStart) -> None:
        self.number, self.stem, self.may_stop = number, start.stem, start.may_stop
        self.stream, self.tip = random.Random(start.seed), -1
        self.watched = self.has_ended = False
        self.steering = Steering(None, None)
        self.drawn: list[int] = []
        self.quantiles: list[float] = []  # of the draws so far, and of some to come
        self.told = 0  # the draws that the drafter has seen
        for _ in range(start.draws_used):
            self.stream.random()

    def quantile(self, depth: int = 0) -> float:
        """Of the draw after so many more tokens."""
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
        self._lease, self._readings = lease, readings if self._request.stats_follow else None
        sampling, with_stats = self._request.sampling, self._readings is not None
        self._draws = [  # by whether a path may stop
            Draw(sampling.temperature, sampling.top_p, sampling.top_k or 0, with_stats, barred)
            for barred in (tuple(sorted(self._request.stop)), ())
        ]
        self._drafts = None
        for path in self._growing:
            path.tip = lease.extend(prefix, [*path.stem, *path.drawn])

    def known_tokens(self) -> int:
        return sum(len(path.stem) + len(path.drawn) for path in self._growing)

    def growth(self, typical_path: float) -> float:
        lengths, limit = (len(path.drawn) for path in self._growing), self._request.limit
        return sum(min(max(typical_path - n, _LEAST_GROWTH), limit - n) for n in lengths)

    def request(self, readout: Readout, room: Room) -> None:
        stepping, self._stepping = self._growing[: room.paths], list[_Path]()
        barred, free = ([p for p in stepping if p.may_stop == may_stop] for may_stop in (0, 1))
        if (
            free
            and not self._drafts
            and (spare := int(room.drafts_per_path * len(stepping) + 1e-6))
        ):
            self._drafts = self._draft(free, spare, room.least_draft)
        self._draw_at_tips(readout, barred, self._draws[False])
        if self._drafts is None:
            self._draw_at_tips(readout, free, self._draws[True])
        else:
            owners = [free[i] for i in self._drafts.paths]
            quantiles = map(_Path.quantile, owners, self._drafts.depths)
            states = self._steer_drafts(self._drafts, owners) if self._is_steered else []
            self._add(readout, self._draws[True], self._drafts.nodes, quantiles, states)
            readout.drafting.append(len(readout) - 1)
            self._stepping += owners

    def _draw_at_tips(self, readout: Readout, paths: list[_Path], draw: Draw) -> None:
        if paths:
            numbered, last = enumerate(paths, len(readout)), self._request.limit - 1
            readout.continued += [read for read, path in numbered if len(path.drawn) < last]
            tips, states = [path.tip for path in paths], (path.steering for path in paths)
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
        sampling, first = self._request.sampling, len(readout.steered)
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
        numbers, tips = [path.number for path in paths], [path.tip for path in paths]
        depths = [request.limit - len(path.drawn) - 1 for path in paths]
        drafts = Drafts(*self._drafter.draft(self._lease.tree, numbers, tips, depths, count, least))
        self._lease.drafted += drafts.nodes
        return drafts

    def advance(self, values: Values) -> object:
        paths, drafts, self._drafts = self._stepping, self._drafts, None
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
        """One token of each path at a time, so that the job sees what it would without drafts."""
        while self._levels or self._queue_forced_tokens():
            paths, values = self._levels.popleft()
            if any(path.has_ended for path in paths):
                rows = [row for row, path in enumerate(paths) if not path.has_ended]
                paths, values = [paths[row] for row in rows], values[rows]
            if paused := self._append(paths, values):
                return Pause(paused)
        self._lease.drop_drafts()
        return None if self._growing else [path.drawn for path in self._all]

    def _queue_forced_tokens(self) -> bool:
        """A token that the grammar forces needs no step. It is forwarded with the next draw."""
        guides = ((p, p.steering.guide) for p in self._growing) if self._request.grammar else ()
        if forced := {path: guide.forced[0] for path, guide in guides if guide and guide.forced}:
            values = np.zeros((len(forced), 4))
            values[:, DRAWN] = [*forced.values()]
            self._levels.append(([*forced], values))
        return bool(forced)

    def _append(self, paths: list[_Path], values: Values) -> dict[int, list[int]]:
        """Return the paths that pause. This runs for every token, so its loops are kept short."""
        request, tokens = self._request, values[:, DRAWN].astype(int).tolist()
        tips, paused, ended = [path.tip for path in paths], {}, []
        if self._readings is not None:
            self._readings.update(zip(zip(tips, tokens), map(reading_of, values.tolist())))  # noqa: B905
        stop, limit, pause_after = request.stop, request.limit, request.pause_after
        for path, token, tip in zip(paths, tokens, self._lease.step(tips, tokens), strict=True):
            path.drawn.append(token)
            path.tip = tip
            if token in stop or len(path.drawn) == limit:
                ended.append(path)
            elif path.watched or (pause_after and pause_after[token]):
                paused[path.number], path.watched = path.drawn, False
            if not path.may_stop:
                path.may_stop = not request.blank[token]
        self._end(ended)
        for path in paths if self._is_steered else ():
            if not path.has_ended:
                path.steering = path.steering.after(path.drawn[-1])
        return paused

    def _end(self, paths: list[_Path]) -> None:
        for path in paths:
            path.has_ended = True
        if paths:
            self._growing = [path for path in self._growing if not path.has_ended]
            self.paths = len(self._growing)
