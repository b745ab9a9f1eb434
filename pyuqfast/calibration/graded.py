"""Graded estimates, and their two halves: one to fit on, and one to test the threshold on.

Forty tickets that say "Out of office" are traffic, and one record that was run forty times is not,
yet the two look alike. So the first result for each input stands for it, and the others are its
repeats. Everything is fitted on distinct inputs, and a threshold must hold both without the repeats
and with them.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pyuqfast import _checks
from pyuqfast._digests import digest_of_input
from pyuqfast.estimate import Estimate, parts_of
from pyuqfast.measures.catalog import SEEN_BY_PROBE
from pyuqfast.records.results import Result
from pyuqfast.records.sheets.gold import of_the_first_model
from pyuqfast.settings import OF_THE_INPUT, Settings

LEAST_ANSWERS = 20
_SURE = 1 - 1e-6
_MIXED = "Some estimates were made with {stored} and some with {current}: fit a policy for each."


class Graded(NamedTuple):
    estimate: Estimate
    grades: Any  # as `Policy.fit` takes them
    group: int = 0  # only groups are independent: records, or the replies to one context
    is_repeat: bool = False  # whether an earlier result has the same input


def input_of(estimate: Estimate) -> str | None:
    """Return what estimates of one input share, or None if nothing shows which input it had.

    Where a log has no prompts, equal replies with equal probabilities count as one input. Sure
    replies do not, since those are alike for any input.
    """
    if estimate.input_digest:
        return estimate.input_digest
    if estimate.mean is None or estimate.mean >= _SURE:
        return None
    # A stored result has null for -inf.
    paths = [(x.text, None if x.logprob == -math.inf else x.logprob) for x in estimate.paths]
    means = [getattr(part, "mean", None) for part in parts_of(estimate).values()]
    return digest_of_input(estimate.mean, estimate.reply, paths, means)


def graded_results(results: Iterable[Result]) -> tuple[list[Estimate], list[Any]]:
    """Return what `Policy.fit` takes for stored results. A record that ran again counts once."""
    estimates = []
    truths = []
    seen = set[tuple[str, str]]()
    reruns = 0
    for result in map(of_the_first_model, results):
        estimate = result.estimate
        truth = result.truth
        if truth is None:
            continue
        digest = input_of(estimate)
        record = repr(result.id), digest or str(hash(tuple(path.text for path in estimate.paths)))
        if record in seen and result.id is not None:
            reruns += 1
            continue
        if estimate.status != "error":  # a record that failed may have been run again
            seen.add(record)
        # The texts are most of a file, and the fit does not read them.
        paths = tuple(replace(path, text="") for path in estimate.paths)
        estimates.append(replace(estimate, paths=paths, input_digest=digest))
        truths.append(truth)
    if reruns:
        message = "results repeat both the id and the input of another, so each is counted once."
        warnings.warn(f"{reruns:,} {message}", stacklevel=1)
    return estimates, truths


def answered(estimates: Iterable[Estimate], correct: Iterable[Any]) -> tuple[list[Graded], float]:
    """Return the estimates that have an answer, and their share of all."""
    estimates = list(_checks.items(estimates))
    labels = list(_checks.items(correct))
    if len(estimates) != len(labels):
        raise ValueError(f"There are {len(estimates):,} estimates and {len(labels):,} labels.")
    if not all(isinstance(estimate, Estimate) for estimate in estimates):
        raise TypeError("estimates must be the results of a Scorer.")
    if seen := sum(estimate.seen_by_probe for estimate in estimates):
        warnings.warn(SEEN_BY_PROBE.format(seen), stacklevel=1)

    if any(estimate.escalated for estimate in estimates):
        raise ValueError(
            "Some estimates are the fallback's: give their `escalated`, with its grade."
        )

    graded = []
    inputs = set[object]()
    for estimate, label in zip(estimates, labels, strict=True):
        if estimate.status == "ok" and not estimate.seen_by_probe:
            own = input_of(estimate) or id(estimate)
            graded.append(Graded(estimate, label, is_repeat=own in inputs))
            inputs.add(own)

    if repeats := len(graded) - len(inputs):
        warnings.warn(
            f"{repeats:,} results repeat the input of another. A threshold must hold both with "
            "those and without them.",
            stacklevel=1,
        )
    if len(inputs) < LEAST_ANSWERS:
        raise ValueError(
            f"Answers to {len(inputs)} distinct inputs cannot support a policy: give at least "
            f"{LEAST_ANSWERS - len(inputs)} more, and better several hundred."
        )
    return graded, len(graded) / (len(estimates) - seen)


def common_settings(graded: Sequence[Graded]) -> dict[str, Any]:
    """Return the settings that the policy holds for. Raises ValueError if the estimates differ."""
    with_images = (one for one in graded if "vision" in one.estimate.settings)
    settings = dict(next(with_images, graded[0]).estimate.settings)
    # Where these vary, the policy holds for any. So it does for the number of given paths.
    may_vary = [name for name in OF_THE_INPUT if name != "vision"]
    if settings.get("temperature") is None and settings.get("mode", "score").startswith("score"):
        may_vary.append("n_paths")

    for one in graded:
        other = one.estimate.settings
        for name in may_vary:
            if other.get(name) != settings.get(name):
                settings.pop(name, None)
        if other != settings:
            Settings.of(settings).check(Settings.of(other), _MIXED)
    return settings


def halves(graded: Sequence[Graded]) -> list[list[Graded]]:
    """Split at random, but repeatably. A group stays together, and gets a number in its half.

    The repeats are dealt out one by one, wherever their input went. Otherwise a frequent input
    could lie in the first half alone, and the test would never meet it.
    """
    by_context = defaultdict[Any, list[Graded]](list)
    for i, one in enumerate(graded):
        if not one.is_repeat:
            by_context[one.estimate.context_digest or i].append(one)
    if len(by_context) < LEAST_ANSWERS:
        raise ValueError(
            f"Replies to {len(by_context)} contexts cannot support a policy: give at least "
            f"{LEAST_ANSWERS} contexts, and better several hundred."
        )

    rng = np.random.default_rng(0)
    repeats = [[one] for one in graded if one.is_repeat]
    both: list[list[Graded]] = [[], []]
    for groups in list(by_context.values()), repeats:
        places = np.array_split(rng.permutation(len(groups)), 2)
        for half, some in zip(both, places, strict=True):
            for number, i in enumerate(some, len(half)):
                half += [one._replace(group=number) for one in groups[i]]
    return both
