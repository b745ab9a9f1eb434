"""Results split by a field, and what a policy really does on them."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import stats

from pyuqfast.calibration.evaluation import intervals
from pyuqfast.calibration.evaluation.comparison import sureness
from pyuqfast.calibration.graded import input_of
from pyuqfast.calibration.parts import Parts
from pyuqfast.calibration.policy import Policy, share_fitted_on
from pyuqfast.records.results import Result
from pyuqfast.records.rows import key

MAX_GROUPS = 100
_FEW_SEEN = 0.1
_NOT_BY_CHANCE = 0.001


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
    """Count what a policy has answered. The parts of a record are not taken as independent."""
    groups: dict[Any, int] = {}
    rows = []
    for number, result in enumerate(results):
        if result.correct is not None and not result.estimate.seen_by_probe:
            group = groups.setdefault(result.group or number, len(groups))
            rows.append((group, not result.estimate.abstain, not result.correct))
    units, is_answered, is_wrong = np.array(rows, int).reshape(-1, 3).T
    answered = is_answered == 1

    figures: dict[str, Any] = {
        "promised_risk": policy.risk,
        "threshold": policy.threshold,
        "answered": int(answered.sum()),
    }
    for name, is_so, own in (
        ("coverage", answered, units),
        ("risk", is_wrong[answered] == 1, units[answered]),
    ):
        own = np.unique(own, return_inverse=True)[1]
        figures[name] = float(is_so.mean()) if len(own) else None
        figures[f"{name}_interval"] = intervals.of_grouped_share(is_so, own) if len(own) else None
    return figures


def note_on_the_sample(results: Iterable[Result]) -> list[str]:
    """Say so if the graded results are plainly no random sample of all."""
    graded: list[float] = []
    others: list[float] = []
    for result in results:
        if result.estimate.status == "ok":
            (others if result.correct is None else graded).append(sureness(result))
    if not (graded and others and stats.mannwhitneyu(graded, others).pvalue < _NOT_BY_CHANCE):
        return []
    return [
        "The model is more sure, or less, of the graded records than of the others, so they are no "
        "random sample. What is found on them does not hold for all: grade the rows that "
        "`pyuqfast export --to-grade` draws."
    ]


def policy_sentence(figures: dict[str, Any]) -> str:
    def share(name: str) -> str:
        return intervals.in_words(figures[name], figures[f"{name}_interval"])

    wrong = f", and {share('risk')} of those are wrong" if figures["answered"] else ""
    promise = f"It was fitted for a risk of {figures['promised_risk']:.1%}."
    return f"The policy answers {share('coverage')}{wrong}. {promise}"
