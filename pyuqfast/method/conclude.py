"""From the vote and the table to an estimate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from pyuqfast.estimate import NO_ANSWER, Estimate, Path
from pyuqfast.measures.statistics import is_exact, sigmoid, summarize
from pyuqfast.method.groups import Group, LogprobBounds
from pyuqfast.method.read import Reasoning
from pyuqfast.method.vote import Ballot


def conclude(
    group: Group,
    paths: Sequence[Reasoning],
    ballot: Ballot,
    table: LogprobBounds | None,
    measures: dict[str, float],
) -> Estimate:
    """`group` is the first member's. The probe's value of an answer is its paths' mean logit.

    An answer that no path gave gets 0.
    """
    estimate = _estimate(group, paths, ballot, table, measures)
    if not group.probe:
        return estimate
    pairs = zip(paths, ballot.answers, strict=True)
    logits = [p.probe_logit or 0.0 for p, answer in pairs if answer and answer == estimate.answer]
    value = {"probe": sigmoid(fmean(logits)) if logits else 0.0} if estimate.answer else {}
    return replace(
        estimate,
        measures=estimate.measures | value,
        seen_by_probe=group.is_seen_by_probe,
    )


def _estimate(
    group: Group,
    paths: Sequence[Reasoning],
    ballot: Ballot,
    table: LogprobBounds | None,
    measures: dict[str, float],
) -> Estimate:
    def listed(logprobs: Sequence[float | None]) -> tuple[Path, ...]:
        return tuple(
            Path(
                text=path.text,
                answer=answer,
                logprob=logprob,
                status=path.status,
                probe=path.probe if group.probe else None,
                finish_reason="length" if path.is_cut_off else "stop",
                error=None if answer else path.error,
            )
            for path, answer, logprob in zip(paths, ballot.answers, logprobs, strict=True)
        )

    if not ballot.contenders:
        return no_answer(listed([None] * len(paths)))
    answer, tied = ballot.contenders[0], ballot.is_tied
    if table is None:
        share, unscored = ballot.counts[answer] / len(paths), listed([None] * len(paths))
        return Estimate(
            answer=answer,
            spelling=ballot.as_written(answer),
            vote_share=share,
            tied=tied,
            measures=measures,
            paths=unscored,
        )
    lows, highs = (dict(zip(ballot.candidates, side.T.tolist(), strict=True)) for side in table)
    summaries = {answer: summarize(column) for answer, column in lows.items()}

    def rank(answer: str) -> tuple[float, str]:
        return summaries[answer].nll, answer

    answer = min(ballot.contenders, key=rank)
    lower, upper, logprobs = summaries[answer], summarize(highs[answer]), lows[answer]
    bounds: tuple[float, float] | None = lower.mean, upper.mean
    if is_exact(lower.mean, upper.mean) and group.has_model:
        # For a path that all but rules the answer out, only the upper bound is finite.
        summaries[answer], logprobs, bounds = upper, highs[answer], None
    return Estimate(
        answer=answer,
        spelling=ballot.as_written(answer),
        **vars(summaries[answer]),
        mean_bounds=bounds,
        vote_share=ballot.counts.get(answer, 0) / len(paths),
        tied=tied,
        candidates={one: summaries[one].mean for one in sorted(summaries, key=rank)},
        measures=measures,
        paths=listed(logprobs),
    )


def no_answer(paths: tuple[Path, ...]) -> Estimate:
    """It says why, by the most common cause among the paths."""
    count = sum(path.finish_reason == "length" for path in paths)
    causes = Counter(path.error for path in paths if path.error).most_common(1)
    cause = f" {causes[0][0]}" if causes else ""
    cause = f" {count} cut off by max_new_tokens, which may be raised." if count else cause
    return Estimate(status="no_answer", error=NO_ANSWER + cause, paths=paths)
