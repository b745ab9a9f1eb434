"""The process that runs math-verify: a line of two formulas in, and one byte out."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import re
import resource
import signal
import sys
from typing import Any

_MOST_BYTES = 2 << 30
_ORPHAN_SECONDS = 30  # the parent kills it long before, unless the parent is gone


def _differ_in_proportion(first: Any, second: Any) -> bool:
    """math-verify allows a fixed difference, so all tiny numbers are equal to it."""
    if not all(getattr(x, "is_number", False) and x.is_finite for x in (first, second)):
        return False
    first, second = (x.doit().evalf(30) for x in (first, second))
    try:
        return bool(abs(first - second) > 1e-11 * max(abs(first), abs(second)) + 1e-150)
    except TypeError:  # a percentage, whose sign it keeps as a symbol
        return False


def main() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    # By default it takes a last letter for a unit and drops it, so that 2g would equal 2h.
    rules = dataclasses.replace(LatexExtractionConfig().normalization_config, units=False)
    latex = [LatexExtractionConfig(normalization_config=rules)]

    @functools.lru_cache(1024)
    def parsed(formula: str) -> Any:
        formula = re.sub(
            r"(?<=.)\\text\{[^{}]*\}(?:\^\d)?$", "", formula
        )  # the caller compares units
        return parse(f"\\boxed{{{formula}}}", latex, parsing_timeout=0)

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
        equal = equal and not _differ_in_proportion(gold[0], answer[0])
        signal.alarm(0)
        os.write(1, b"1" if equal else b"0")


if __name__ == "__main__":
    main()
