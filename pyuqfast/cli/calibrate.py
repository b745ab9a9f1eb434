"""``pyuqfast calibrate``"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from pyuqfast import _checks
from pyuqfast.cli import flags


def calibrate(
    results: flags.Results,
    output: Annotated[Path, Option("--output", "-o", help="Where to save the policy.")],
    risk: Annotated[float, Option(help="The highest error rate among the answers given.")] = 0.1,
) -> None:
    """Fit a confidence, and a threshold below which to abstain. Use them with --policy."""
    _checks.installed("eval", "sklearn")
    from pyuqfast import registry
    from pyuqfast.calibration.graded import graded_results
    from pyuqfast.calibration.policy import Policy, has_several_thresholds
    from pyuqfast.calibration.policy_file import KIND
    from pyuqfast.records.results import read

    flags.check_replaceable(output, f'"kind": "{KIND}"', "a policy")
    estimates, correct = graded_results(read(results))
    if not correct:
        raise ValueError(f"No result in {results} is graded: run on records that have `gold`.")
    policy = Policy.fit(estimates, correct, risk=risk)
    policy.save(output)

    noun = (registry.find(policy.settings.get("parts")) or registry.default()).parts.noun
    least = f"at least {policy.threshold:.3f}"
    if has_several_thresholds(policy):
        least = f"above its question's own threshold, which is {least}"
    print(
        f"Answer when the confidence is {least}: that is "
        f"{policy.coverage:.0%} of the held-out {noun}. With probability 0.9, at most "
        f"{100 * risk:g}% of those answers are wrong. Saved to {output}."
    )
    if policy.record_threshold is not None:
        print(
            f"Pass a whole record when its confidence is at least {policy.record_threshold:.3f}: "
            f"that is {policy.record_coverage:.0%} of the held-out ones, with the same guarantee."
        )
    if not policy.settings:
        print("note: The results record no settings, so the policy checks none.", file=sys.stderr)
