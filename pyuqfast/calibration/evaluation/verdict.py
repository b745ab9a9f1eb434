"""What `eval` says first: what the figures come to, and what to do next."""

from typing import Any, NamedTuple

from pyuqfast.calibration.evaluation.intervals import in_words

_ENOUGH_TO_CALIBRATE = 100  # graded records
_GRADE = "Draw rows with `pyuqfast export RESULTS --to-grade 300 -o sheet.xlsx`, and grade them."
_CALIBRATE = "Fit a policy with `pyuqfast calibrate`, on the same results and gold."
_CALIBRATE_AGAIN = f"{_GRADE} Then fit the policy again with `pyuqfast calibrate --gold`."


class Verdict(NamedTuple):
    verdict: str
    next_step: str


def of(summary: dict[str, Any], level: dict[str, Any], noun: str, has_seen: bool) -> Verdict:
    """`level` has the figures of the parts, if there are any. `noun` names those.

    `has_seen` is whether the policy was fitted on these inputs.
    """
    drift = summary.get("drift")
    if drift and drift["drifted"]:
        changed = [sign for sign in drift["signs"] if sign["has_changed"]]
        sign = max(changed, key=lambda sign: abs(sign["now"] - sign["fitted"]))
        change = f'"{sign["name"]}" was {sign["fitted"]:.0%}, and is now {sign["now"]:.0%}'
        found = f"The traffic has drifted, so the guarantee may have lapsed: {change}."
        advice = "Look at the rows that abstain, in case the options lack one."
        return Verdict(found, f"{advice} {_CALIBRATE_AGAIN}")
    if not summary["n"]:
        return _with_no_gold(drift)

    accuracy = in_words(level["accuracy"], level["accuracy_interval"])
    found = f"{accuracy} of the {noun} are right."
    baseline = level["commonest_accuracy"]
    is_weak = baseline is not None and level["accuracy_interval"][0] <= baseline
    if baseline is not None:
        doubt = ", and these records do not show the model to be better" if is_weak else ""
        found += f" Always giving the commonest answer gets {baseline:.1%}{doubt}."
    if policy := level.get("policy"):
        about, next_step = _of_a_policy(policy, has_seen)
        return Verdict(f"{found} {about}", next_step)
    if summary["n"] < _ENOUGH_TO_CALIBRATE:
        return Verdict(found, f"A policy needs more graded records than {summary['n']}. {_GRADE}")
    if "confidence" in level["measures"]:
        return Verdict(found, "To see whether the policy keeps its promise, give it as --policy.")
    return Verdict(found, f"{_CALIBRATE} If it answers too few, try a larger model.")


def _with_no_gold(drift: dict[str, Any] | None) -> Verdict:
    if not drift:
        return Verdict("No result is graded, so only the share that is escalated is known.", _GRADE)
    if drift["drifted"] is None:
        return Verdict(
            "This policy does not record its traffic, so drift cannot be tested.",
            "Fit it again with `pyuqfast calibrate`, on the results that it was fitted on.",
        )
    return Verdict(
        f"These {drift['n']:,} records show no drift. That cannot show a change in what is right.",
        "Keep the policy, and grade a random sample from time to time.",
    )


def _of_a_policy(policy: dict[str, Any], has_seen: bool) -> tuple[str, str]:
    if not policy["answered"]:
        return "The policy answers none of them.", _CALIBRATE_AGAIN
    promised = policy["promised_risk"]
    found = f"The policy answers {policy['coverage']:.1%}, of which {policy['risk']:.1%} are wrong"
    if has_seen:
        advice = "Use it with --policy, and judge it on records that it has not seen."
        return f"{found}, but it was fitted on these inputs.", advice
    if policy["risk_interval"][0] > promised:
        return f"{found}. That breaks its promise of {promised:.0%}.", _CALIBRATE_AGAIN
    if policy["risk"] > promised:
        return f"{found}. That is over its {promised:.0%}, though it may be chance.", _GRADE
    advice = "Use it with --policy. With --fallback-model, a larger model answers the rest."
    return f"{found}. That is within its promise of {promised:.0%}.", advice
