"""Results split by a field, and what a policy really does on them."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pyuqfast.calibration.graded import input_of
from pyuqfast.calibration.parts import Parts
from pyuqfast.calibration.policy import Policy, share_fitted_on
from pyuqfast.records.results import Result
from pyuqfast.records.rows import key

MAX_GROUPS = 100
_FEW_SEEN = 0.1


def groups(results: Iterable[Result], field: str) -> dict[str, list[Result]]:
    """Split the graded results by a kept column, a field of theirs, or a setting."""
    found = defaultdict(list)
    exists = False
    for result in results:
        if result.correct is None or result.estimate.seen_by_probe:
            continue
        estimate = replace(result.estimate, paths=())  # which are most of a file
        fields = estimate.settings | vars(estimate) | {"id": result.id, "gold": result.gold}
        fields |= {key(name): value for name, value in (result.kept or {}).items()}
        exists |= key(field) in fields
        value = fields.get(key(field))
        name = value if isinstance(value, str) else json.dumps(value)
        found[name].append(replace(result, estimate=estimate, question=None, kept=None))
        if len(found) > MAX_GROUPS:
            raise ValueError(f"`{field}` has over {MAX_GROUPS} values: choose another --by.")
    if not exists:
        raise ValueError(f"The results have no `{field}`: run with --keep {field}.")
    return dict(sorted(found.items()))


def by_name(results: Iterable[Result], parts: Parts) -> dict[str, list[Result]]:
    """Split the results of parts by their names, and keep the most frequent names."""
    found = defaultdict(list)
    for result in results:
        if not result.estimate.seen_by_probe:
            found[parts.group_of(result.id)].append(result)
    most_frequent = sorted(found, key=lambda name: -len(found[name]))[:MAX_GROUPS]
    return {name: found[name] for name in sorted(most_frequent)}


def note_on_own_inputs(results: Iterable[Result], policy: Policy) -> list[str]:
    """Say so if the policy has seen these inputs. A few frequent ones are in any traffic."""
    share = share_fitted_on(policy, (input_of(result.estimate) for result in results))
    if share < _FEW_SEEN:
        return []
    return [
        f"The policy was fitted on about {share:.0%} of these inputs, so its figures here flatter "
        "it. Judge it on other graded records."
    ]


def policy_figures(results: Iterable[Result], policy: Policy) -> dict[str, Any]:
    """Count what a policy has answered. The intervals are exact, and hold 95%.

    The parts of a record are not independent, so they get no interval.
    """
    from scipy.stats import binomtest

    total = answered = wrong = 0
    are_independent = True
    for result in results:
        if result.correct is None or result.estimate.seen_by_probe:
            continue
        are_independent &= result.group is None
        total += 1
        if not result.estimate.abstain:
            answered += 1
            wrong += not result.correct

    figures: dict[str, Any] = {
        "promised_risk": policy.risk,
        "threshold": policy.threshold,
        "answered": answered,
    }
    for name, count, size in ("coverage", answered, total), ("risk", wrong, answered):
        figures[name] = count / size if size else None
        has_interval = size and are_independent
        figures[f"{name}_interval"] = (
            list(binomtest(count, size).proportion_ci()) if has_interval else None
        )
    return figures


def policy_sentence(figures: dict[str, Any]) -> str:
    def share(name: str) -> str:
        if not figures[f"{name}_interval"]:
            return f"{figures[name]:.1%}"
        low, high = figures[f"{name}_interval"]
        return f"{figures[name]:.1%} ({low:.1%} to {high:.1%})"

    wrong = f", and {share('risk')} of those are wrong" if figures["answered"] else ""
    promise = f"It was fitted for a risk of {figures['promised_risk']:.1%}."
    return f"The policy answers {share('coverage')}{wrong}. {promise}"
