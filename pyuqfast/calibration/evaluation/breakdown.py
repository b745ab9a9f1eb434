"""Results split by a field, and what a policy really does on them."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pyuqfast.calibration.graded import input_of
from pyuqfast.calibration.policy import Policy, share_fitted_on
from pyuqfast.kinds.fields.leaves import general_name
from pyuqfast.records.results import Result
from pyuqfast.records.rows import key

MAX_GROUPS = 100
_FEW_SEEN = 0.1


def groups(results: Iterable[Result], field: str) -> dict[str, list[Result]]:
    """The graded results, by a column that `run --keep` kept, a field of theirs, or a setting."""
    found, exists = defaultdict(list), False
    for result in results:
        if result.correct is None or result.estimate.seen_by_probe:
            continue
        estimate = replace(result.estimate, paths=())  # which are most of a file
        fields = estimate.settings | vars(estimate) | {"id": result.id, "gold": result.gold}
        fields |= {key(name): value for name, value in (result.kept or {}).items()}
        exists, value = exists or key(field) in fields, fields.get(key(field))
        name = value if isinstance(value, str) else json.dumps(value)
        found[name].append(replace(result, estimate=estimate, question=None, kept=None))
        if len(found) > MAX_GROUPS:
            raise ValueError(f"`{field}` has over {MAX_GROUPS} values: choose another --by.")
    if not exists:
        raise ValueError(f"The results have no `{field}`: run with --keep {field}.")
    return dict(sorted(found.items()))


def by_field(parts: Iterable[Result]) -> dict[str, list[Result]]:
    """The most frequent fields. All the items of a list count as one."""
    found = defaultdict(list)
    for part in parts:
        if not part.estimate.seen_by_probe:
            found[general_name(part.id).removesuffix(" (left out)")].append(part)
    return dict(sorted(sorted(found.items(), key=lambda item: -len(item[1]))[:MAX_GROUPS]))


def decided(results: Iterable[Result], policy: Policy) -> Iterable[Result]:
    """A policy may change a decision, and so its grade."""
    for result in results:
        result = replace(result, estimate=policy.apply(result.estimate))
        if result.estimate.decisions and result.grades:
            grades = {
                name: result.estimate.decisions[name].value == x for name, x in result.gold.items()
            }
            result = replace(result, grades=grades, correct=all(grades.values()))
        yield result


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
    """Of results that it has decided. The intervals are exact, and hold 95%.

    Fields and sentences are not independent, so they get none.
    """
    from scipy.stats import binomtest

    total = answered = wrong = 0
    are_independent = True
    for result in results:
        if result.correct is not None and not result.estimate.seen_by_probe:
            are_independent &= result.group is None
            total, given = total + 1, not result.estimate.abstain
            answered, wrong = answered + given, wrong + (given and not result.correct)
    figures = {"promised_risk": policy.risk, "threshold": policy.threshold, "answered": answered}
    shares: dict[str, Any] = {}
    for name, count, of in ("coverage", answered, total), ("risk", wrong, answered):
        shares[name] = count / of if of else None
        interval = list(binomtest(count, of).proportion_ci()) if of and are_independent else None
        shares[f"{name}_interval"] = interval
    return figures | shares


def policy_sentence(figures: dict[str, Any]) -> str:
    def share(name: str) -> str:
        interval = figures[f"{name}_interval"]
        return f"{figures[name]:.1%}" + (
            " ({:.1%} to {:.1%})".format(*interval) if interval else ""
        )

    wrong = f", and {share('risk')} of those are wrong" if figures["answered"] else ""
    promise = f"It was fitted for a risk of {figures['promised_risk']:.1%}."
    return f"The policy answers {share('coverage')}{wrong}. {promise}"
