"""The process that runs math-verify: a line of two formulas in, and one byte out."""

import contextlib
import functools
import json
import logging
import os
import resource
import signal
import sys
from typing import Any

_MOST_BYTES = 2 << 30
_ORPHAN_SECONDS = 30  # the parent kills it long before, unless the parent is gone


def main() -> None:
    from math_verify import parse, verify

    @functools.lru_cache(1024)
    def parsed(formula: str) -> Any:
        return parse(f"\\boxed{{{formula}}}", parsing_timeout=0)

    logging.disable()  # it warns that it has no time limit of its own
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    with contextlib.suppress(ValueError):  # the system's limit is lower, or it has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    verify(parsed(r"\frac{x}{\sqrt{2}}"), parsed("(1, 2)"), timeout_seconds=0)  # the first is slow
    os.write(1, b"1")
    for line in sys.stdin:
        signal.alarm(_ORPHAN_SECONDS)
        gold, answer = map(parsed, json.loads(line))
        equal = verify(gold, answer, float_rounding=12, timeout_seconds=0)
        signal.alarm(0)
        os.write(1, b"1" if equal else b"0")


if __name__ == "__main__":
    main()
