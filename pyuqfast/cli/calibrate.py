"""``pyuqfast calibrate``"""

import sys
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
    from pyuqfast.calibration.fitting import warn_of_repeats
    from pyuqfast.calibration.policy import Policy
    from pyuqfast.io.results import read

    options.check_replaceable(output, '"kind": "pyuqfast policy"', "a policy")
    estimates, correct, seen, repeats = [], [], set[object](), 0
    for result in read(results):
        if result.truth is None:
            continue
        # One record may have been run twice, and one question may stand in two records.
        texts = hash(
            (
                result.estimate.reply,
                str([x.logprobs for x in result.estimate.decisions.values()]),
                *(path.text for path in result.estimate.paths),
            )
        )
        scores = hash((result.estimate.mean, *(path.logprob for path in result.estimate.paths)))
        keys: set[object] = {(str(result.id), texts, scores)}
        if result.question:
            keys |= {(result.question, str(result.id)), (result.question, texts)}
        repeats += bool(keys & seen)
        if not keys & seen:
            # The texts are most of a file, and the fit only tells repeats by them.
            paths = tuple(replace(path, text=str(texts)) for path in result.estimate.paths)
            estimates.append(replace(result.estimate, paths=paths))
            correct.append(result.truth)
        seen |= keys
    warn_of_repeats(repeats)
    if not correct:
        raise ValueError(f"No result in {results} is graded: run on records that have `gold`.")
    policy = Policy.fit(estimates, correct, risk=risk)
    policy.save(output)
    kind = policy.settings.get("parts", "answer").replace("answer", "questions")
    print(
        f"Answer when the confidence is at least {policy.threshold:.3f}: that is "
        f"{policy.coverage:.0%} of the held-out {kind}. With probability 0.9, at most "
        f"{100 * risk:g}% of those answers are wrong. Saved to {output}."
    )
    if policy.record_threshold is not None:
        print(
            f"Pass a whole record when its confidence is at least {policy.record_threshold:.3f}: "
            "that "
            f"is {policy.record_coverage:.0%} of the held-out ones, with the same guarantee."
        )
    if not policy.settings:
        print("note: The results record no settings, so the policy checks none.", file=sys.stderr)
