"""Whether two formulas are equal, as math-verify judges. Needs the `math` extra.

math-verify runs in a process of its own. Its time limits work only in a main thread, and nothing
but a kill ends the working out of a number such as ``9^{9^{9^9}}``.
"""

import functools
import itertools
import json
import os
import re
import select
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

_PAIR_SECONDS = 2
_VOTE_SECONDS = 20
_START_SECONDS = 120
_NUMBER = re.compile(r"-?[\d./]+")
# math-verify overlooks these, and would take 31_4 for 31_5, R for r, f' for f'', and cm for m.
_BASES_AND_CAPITALS = re.compile(r"(?<=\d)_(?:\{.*?\}|\d)|(?<![\\A-Za-z])[A-Z](?![a-z])|'+")
_UNITS = re.compile(r"\\text\{.*?\}")


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, gold: str, answer: str) -> bool | None:
        """Ask the worker whether two formulas are equal. Return None if it takes too long."""
        with self._lock:
            if self._process is None:
                command = [
                    sys.executable,
                    "-P",
                    str(Path(__file__).with_name("equality_worker.py")),
                ]
                environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
                pipes = subprocess.PIPE, subprocess.PIPE
                self._process = subprocess.Popen(command, 0, None, *pipes, env=environment)
                if self._reply(_START_SECONDS) is None:
                    raise RuntimeError("math-verify did not start: see its message above.")
            assert self._process.stdin
            self._process.stdin.write(json.dumps([gold, answer]).encode() + b"\n")
            return self._reply(_PAIR_SECONDS)

    def _reply(self, seconds: float) -> bool | None:
        assert self._process and self._process.stdout
        poll = select.poll()
        poll.register(self._process.stdout, select.POLLIN)
        if poll.poll(1000 * seconds) and (reply := self._process.stdout.read(1)):
            return reply == b"1"
        with self._process as process:
            self._process = None
            process.kill()
        return None


@functools.cache
def _worker(process_id: int) -> _Worker:
    """Start this process's worker. A fork needs its own, or the two would share pipes."""
    return _Worker()


@functools.lru_cache(1 << 14)
def _verdict(gold: str, answer: str) -> bool | None:
    return _worker(os.getpid()).ask(gold, answer)


@functools.lru_cache(1 << 14)
def _is_tractable(formula: str) -> bool:
    """Tried alone first, so that a hostile formula costs one time limit in all."""
    if _NUMBER.fullmatch(formula) or _verdict(r"\pi + 7", formula) is not None:
        return True
    _warn(f"{formula:.80} takes too long to work out, so it is compared by its spelling.")
    return False


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def matches(gold: str, answer: str) -> bool:
    """Compare two normal forms. An equation matches a gold that is its value, but not back."""
    if gold == answer or (_NUMBER.fullmatch(gold) and _NUMBER.fullmatch(answer)):
        return gold == answer  # math-verify would round them
    marks, units = (
        [set(kind.findall(x)) for x in (gold, answer)] for kind in (_BASES_AND_CAPITALS, _UNITS)
    )
    if marks[0] != marks[1] or (all(units) and units[0] != units[1]):
        return False
    letters = set(re.sub(r"\\[A-Za-z]+(?:(?<=text)\{.*?\})?|[^A-Za-z]", "", gold))
    if any(letter.swapcase() in letters for letter in letters):  # it would take R - r for r - R
        return False
    return _is_tractable(gold) and _is_tractable(answer) and bool(_verdict(gold, answer))


def classes(formulas: Sequence[str]) -> list[int]:
    """Return, for each of these distinct normal forms, the index of the first that it equals."""
    firsts: list[int] = []
    found = []
    deadline = time.monotonic() + _VOTE_SECONDS
    for i, formula in enumerate(formulas):
        earlier = itertools.takewhile(lambda _: time.monotonic() < deadline, firsts)
        equal = (
            j for j in earlier if matches(formulas[j], formula) and matches(formula, formulas[j])
        )
        found.append(next(equal, i))
        firsts += [i] * (found[-1] == i)
    if time.monotonic() >= deadline:
        _warn(
            f"Comparing formulas took over {_VOTE_SECONDS} s, so the rest are compared by spelling."
        )
    return found
