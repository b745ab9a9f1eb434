"""From the vote and the table to an estimate."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyuqfast.estimate import Estimate, Path
from pyuqfast.measures.statistics import summarize
from pyuqfast.method.read import Reasoning
from pyuqfast.method.vote import Ballot


def conclude(
    paths: Sequence[Reasoning],
    ballot: Ballot,
    table: NDArray[np.float64],
    measures: dict[str, float],
) -> Estimate:
    """`table` is [paths, candidates]."""

    def listed(logprobs: Sequence[float | None]) -> tuple[Path, ...]:
        return tuple(
            Path(text=path.text, answer=answer, logprob=logprob, status=path.status)
            for path, answer, logprob in zip(paths, ballot.answers, logprobs, strict=True)
        )

    if not ballot.contenders:
        return Estimate(status="no_answer", paths=listed([None] * len(paths)))
    columns = dict(zip(ballot.candidates, table.T.tolist(), strict=True))
    summaries = {answer: summarize(column) for answer, column in columns.items()}
    ranked = sorted(ballot.candidates, key=lambda answer: (summaries[answer].nll, answer))
    answer = next(answer for answer in ranked if answer in ballot.contenders)
    return Estimate(
        answer=answer,
        **vars(summaries[answer]),
        vote_share=ballot.counts.get(answer, 0) / len(paths),
        tied=len(ballot.contenders) > 1,
        candidates={candidate: summaries[candidate].mean for candidate in ranked},
        measures=measures,
        paths=listed(columns[answer]),
    )
