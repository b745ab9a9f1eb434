"""``pyuqfast calibrate``"""

import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from pyuqfast import _checks
from pyuqfast.cli import options


def calibrate(
    results: options.Results,
    output: Annotated[Path, Option("--output", "-o", help="Where to save the policy.")],
    risk: Annotated[float, Option(help="The highest error rate among the answers given.")] = 0.1,
) -> None:
    """Fit a confidence, and a threshold below which to abstain. Use them with --policy."""
    _checks.installed("eval", "sklearn")
    from pyuqfast.calibration.graded import input_of
    from pyuqfast.calibration.policy import Policy
    from pyuqfast.records.results import read

    options.check_replaceable(output, '"kind": "pyuqfast policy"', "a policy")
    estimates, correct = [], []
    seen, reruns = set[tuple[str, str]](), 0
    for result in read(results):
        if result.truth is None:
            continue
        digest = input_of(result.estimate)
        # The texts are most of a file, and the fit does not read them.
        texts = hash(tuple(path.text for path in result.estimate.paths))
        record = repr(result.id), digest or str(texts)
        if record in seen and result.id is not None:
            reruns += 1
            continue
        if result.estimate.status != "error":  # a record that failed may have been run again
            seen.add(record)
        paths = tuple(replace(path, text="") for path in result.estimate.paths)
        estimates.append(replace(result.estimate, paths=paths, input_digest=digest))
        correct.append(result.truth)
    if reruns:
        message = "results repeat both the id and the input of another, so each is counted once."
        warnings.warn(f"{reruns:,} {message}", stacklevel=1)
    if not correct:
        raise ValueError(f"No result in {results} is graded: run on records that have `gold`.")
    policy = Policy.fit(estimates, correct, risk=risk)
    policy.save(output)
    kind = policy.settings.get("parts", "answer").replace("answer", "questions")
    least = f"at least {policy.threshold:.3f}"
    if len(estimates[0].decisions) > 1:
        least = f"above its question's own threshold, which is {least}"
    print(
        f"Answer when the confidence is {least}: that is "
        f"{policy.coverage:.0%} of the held-out {kind}. With probability 0.9, at most "
        f"{100 * risk:g}% of those answers are wrong. Saved to {output}."
    )
    if policy.record_threshold is not None:
        print(
            f"Pass a whole record when its confidence is at least {policy.record_threshold:.3f}: "
            f"that is {policy.record_coverage:.0%} of the held-out ones, with the same guarantee."
        )
    if not policy.settings:
        print("note: The results record no settings, so the policy checks none.", file=sys.stderr)
