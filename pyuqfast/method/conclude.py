"""From the vote and the table to an estimate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from pyuqfast.estimate import NO_ANSWER, Estimate, Path
from pyuqfast.measures.statistics import is_exact, sigmoid, summarize
from pyuqfast.method.groups import Group, LogprobBounds
from pyuqfast.method.vote import Ballot


def conclude(
    group: Group, ballot: Ballot, table: LogprobBounds | None, measures: dict[str, float]
) -> Estimate:
    if not ballot.contenders:
        estimate = no_answer(_listed(group, ballot))
    elif table is None:
        estimate = _voted(group, ballot, ballot.contenders[0], measures)
    else:
        estimate = _scored(group, ballot, table, measures)
    return _with_probe_value(estimate, group, ballot) if group.probe else estimate


def no_answer(paths: tuple[Path, ...]) -> Estimate:
    """Make an estimate that says why it has no answer, by the paths' most common cause."""
    error = NO_ANSWER
    if cut_off := sum(path.finish_reason == "length" for path in paths):
        error += f" {cut_off} cut off by max_new_tokens, which may be raised."
    elif causes := Counter(path.error for path in paths if path.error):
        error += f" {causes.most_common(1)[0][0]}"
    return Estimate(status="no_answer", error=error, paths=paths)


def _voted(
    group: Group,
    ballot: Ballot,
    answer: str,
    measures: dict[str, float],
    logprobs: Sequence[float] | None = None,
) -> Estimate:
    return Estimate(
        answer=answer,
        spelling=ballot.as_written(answer),
        vote_share=ballot.counts.get(answer, 0) / len(group.paths),
        tied=ballot.is_tied,
        measures=measures,
        paths=_listed(group, ballot, logprobs),
    )


def _scored(
    group: Group, ballot: Ballot, table: LogprobBounds, measures: dict[str, float]
) -> Estimate:
    lows, highs = (dict(zip(ballot.candidates, side.T.tolist(), strict=True)) for side in table)
    summaries = {answer: summarize(column) for answer, column in lows.items()}

    def rank(answer: str) -> tuple[float, str]:
        return summaries[answer].nll, answer

    answer = min(ballot.contenders, key=rank)
    logprobs = lows[answer]
    lower = summaries[answer]
    upper = summarize(highs[answer])
    bounds: tuple[float, float] | None = lower.mean, upper.mean
    if group.has_model and is_exact(lower.mean, upper.mean):
        # For a path that all but rules the answer out, only the upper bound is finite.
        summaries[answer] = upper
        logprobs = highs[answer]
        bounds = None
    return replace(
        _voted(group, ballot, answer, measures, logprobs),
        **vars(summaries[answer]),
        mean_bounds=bounds,
        candidates={one: summaries[one].mean for one in sorted(summaries, key=rank)},
    )


def _listed(
    group: Group, ballot: Ballot, logprobs: Sequence[float] | None = None
) -> tuple[Path, ...]:
    return tuple(
        Path(
            text=path.text,
            answer=answer,
            logprob=logprobs[i] if logprobs else None,
            status=path.status,
            probe=path.probe if group.probe else None,
            finish_reason="length" if path.is_cut_off else "stop",
            error=str(path.error) if path.error and not answer else None,
        )
        for i, (path, answer) in enumerate(zip(group.paths, ballot.answers, strict=True))
    )


def _with_probe_value(estimate: Estimate, group: Group, ballot: Ballot) -> Estimate:
    """The probe's value of an answer is that of its paths' mean logit, or 0 if no path gave it."""
    measures = dict(estimate.measures)
    if estimate.answer:
        pairs = zip(group.paths, ballot.answers, strict=True)
        logits = [path.probe_logit or 0.0 for path, answer in pairs if answer == estimate.answer]
        measures["probe"] = sigmoid(fmean(logits)) if logits else 0.0
    return replace(estimate, measures=measures, seen_by_probe=group.is_seen_by_probe)
