"""From cut paths to an estimate: vote, score the candidates, and sum up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyuqfast.answers.similarity import Similarity
from pyuqfast.answers.statement import as_statement, read_statement
from pyuqfast.answers.voting import spokesmen, tally
from pyuqfast.engine.tasks import Job
from pyuqfast.estimate import Estimate, Path
from pyuqfast.measures.catalog import need
from pyuqfast.measures.statistics import summarize
from pyuqfast.measures.table import table_measures
from pyuqfast.measures.texts import measures_of
from pyuqfast.measures.tokens import token_measures
from pyuqfast.method.paths import PathSource, Reasoning
from pyuqfast.method.table import Spelling, Table
from pyuqfast.prompts import check_text

# Each costs a few tokens under every path. Answers that tie for the lead are all scored.
LEADING_CANDIDATES = 4


def spelling_of(answer: object, answer_type: str) -> Spelling:
    """An answer that the user names."""
    statement = check_text("answer", as_statement(answer))
    reading = read_statement(statement, answer_type)
    if reading is None or reading.answer is None:
        raise ValueError(f"{answer!r} is not an answer of the type {answer_type!r}.")
    text = statement[reading.start : reading.end] if isinstance(answer, str) else reading.answer
    return Spelling(text, reading.answer, reading.kind)


class Scores(NamedTuple):
    """What one model says of some of the paths."""

    logprobs: NDArray[np.float64]  # [paths, candidates]
    tokens: list[list[tuple[float, float]]]  # empty unless a measure needs them


class Ballot:
    """The vote on a prompt's paths, which may come from several models.

    A `named` answer takes the place of the winner.
    """

    def __init__(
        self,
        paths: Sequence[Reasoning],
        question: str,
        similarity: Similarity,
        measures: Sequence[str],
        named: Spelling | None = None,
    ) -> None:
        self._paths, self._question = paths, question
        self._similarity, self._measures = similarity, measures
        used = [Spelling(p.spelling, p.found.answer, p.found.kind) for p in paths if p.found]
        used += [named] if named else []
        same = spokesmen([s.answer for s in used if s.kind == "text"], similarity, question)
        if named:  # it speaks for its own class
            leader = same.get(named.answer)
            same = {a: named.answer if first == leader else first for a, first in same.items()}
        used += [spelling._replace(text=spelling.answer) for spelling in used]
        self._spellings = sorted({s._replace(answer=same.get(s.answer, s.answer)) for s in used})
        self._answers = [path.answer and same.get(path.answer, path.answer) for path in paths]

        counts = self._counts = tally(self._answers).counts
        most = max(counts.values(), default=0)
        self._contenders = [named.answer] if named else [a for a in counts if counts[a] == most]
        self._candidates = list(dict.fromkeys(self._contenders + list(counts)[:LEADING_CANDIDATES]))

    def score(self, source: PathSource, paths: Sequence[Reasoning]) -> Job[Scores]:
        if not self._candidates:
            return Scores(np.empty((len(paths), 0)), [])
        table = Table(
            self._spellings, self._candidates, self._contenders, source.vocabulary, source.model
        )
        # First, so that given paths go through the model once: a cached token has no logits.
        tokens = (yield from source.token_stats(paths)) if need("tokens", self._measures) else []
        whole = len(paths) == len(self._paths)
        return Scores((yield from table.fill(source.prefix, paths, whole=whole)), tokens)

    def estimate(self, scores: Sequence[Scores]) -> Estimate:
        """`scores` cover the paths in their order."""
        if not self._candidates:
            return Estimate(status="no_answer", paths=self._results([None] * len(self._paths)))
        logprobs = np.concatenate([part.logprobs for part in scores])
        columns = dict(zip(self._candidates, logprobs.T.tolist(), strict=True))
        summaries = {answer: summarize(column) for answer, column in columns.items()}
        ranked = sorted(self._candidates, key=lambda answer: (summaries[answer].nll, answer))
        answer = next(answer for answer in ranked if answer in self._contenders)

        measured: dict[str, float] = {}
        if need("table", self._measures):
            measured |= table_measures(logprobs)
        if need("tokens", self._measures):
            measured |= token_measures([path for part in scores for path in part.tokens])
        if need("texts", self._measures):
            own = [path.answer for path in self._paths]
            measured |= measures_of(own, self._similarity, self._question)
        return Estimate(
            answer=answer,
            mean=summaries[answer].mean,
            std=summaries[answer].std,
            nll=summaries[answer].nll,
            vote_share=self._counts.get(answer, 0) / len(self._paths),
            tied=len(self._contenders) > 1,
            candidates={candidate: summaries[candidate].mean for candidate in ranked},
            measures={name: measured[name] for name in self._measures},
            paths=self._results(columns[answer]),
        )

    def _results(self, logprobs: Sequence[float | None]) -> tuple[Path, ...]:
        return tuple(
            Path(text=path.text, answer=answer, logprob=logprob, status=path.status)
            for path, answer, logprob in zip(self._paths, self._answers, logprobs, strict=True)
        )
