"""``pyuqfast calibrate``"""

import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Option

from pyuqfast import _checks
from pyuqfast.cli import flags


def calibrate(
    results: flags.Results,
    output: Annotated[Path, Option("--output", "-o", help="Where to save the policy.")],
    risk: Annotated[float, Option(help="The highest error rate among the answers given.")] = 0.1,
    gold: flags.Gold = None,
    decimal: flags.Decimal = None,
    each_option: Annotated[
        bool, Option("--each-option", help="For decisions: bound the misses of each option.")
    ] = False,
) -> None:
    """Fit a confidence, and a threshold below which to abstain. Use them with --policy."""
    _checks.installed("eval", "sklearn")
    from pyuqfast import registry
    from pyuqfast.calibration.evaluation.breakdown import note_on_the_sample
    from pyuqfast.calibration.evaluation.comparison import NO_GOLD
    from pyuqfast.calibration.graded import graded_results
    from pyuqfast.calibration.policy import Policy, has_several_thresholds
    from pyuqfast.calibration.policy_file import KIND

    flags.check_replaceable(output, f'"kind": "{KIND}"', "a policy")
    read = flags.reader(results, gold, decimal)
    estimates, correct = graded_results(read())
    if not correct:
        raise ValueError(NO_GOLD)
    for note in note_on_the_sample(read()):
        warnings.warn(note, stacklevel=1)
    policy = Policy.fit(estimates, correct, risk=risk, each_option=each_option)
    policy.save(output)

    noun = (registry.find(policy.settings.get("parts")) or registry.default()).parts.noun
    least = f"at least {policy.threshold:.3f}"
    if has_several_thresholds(policy):
        least = f"above its question's own threshold, which is {least}"
    promise = "of those answers are wrong"
    if each_option:
        least += ", and every other option is ruled out"
        promise = "of an option's records are given another answer"
    if policy.settings.get("embedder"):
        least += ", and the input is familiar"
    print(
        f"Answer when the confidence is {least}: that is {policy.coverage:.0%} of the held-out "
        f"{noun}. With probability 0.9, at most {100 * risk:g}% {promise}. Saved to {output}."
    )
    if policy.record_threshold is not None:
        print(
            f"Pass a whole record when its confidence is at least {policy.record_threshold:.3f}: "
            f"that is {policy.record_coverage:.0%} of the held-out ones, with the same guarantee."
        )
    if not policy.settings:
        print("note: The results record no settings, so the policy checks none.", file=sys.stderr)
