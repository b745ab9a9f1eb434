"""One model's paths with short answers: scored by that model, or known only from a log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from pyuqfast.engine.requests import Job, LogRequest
from pyuqfast.kinds.answer.cutting import NoAnswer, answer_in
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.method.groups import LoggedPaths, LogprobBounds, ModelPaths
from pyuqfast.method.member import ProbeFacts
from pyuqfast.method.paths import CUT_OFF, Found, Reasoning, status_of
from pyuqfast.method.vote import Ballot
from pyuqfast.records.completions import Completion

if TYPE_CHECKING:
    from pyuqfast.kinds.answer.reader import AnswerReader


@dataclass(frozen=True)
class AnswerPaths(ModelPaths):
    reader: "AnswerReader"

    @property
    def extractor(self) -> Extractor:
        return self.reader.extractor

    @property
    def probe(self) -> ProbeFacts | None:
        return self.reader.member.probe_of("answer")

    def probed_rows(self, path: Reasoning) -> tuple[list[int], list[slice]]:
        """A probe reads a path up to the end of its answer, and that answer again."""
        tokens, first = self.reader.up_to_answer(path)
        answer_start = min(len(path.stem), len(tokens) - 1)
        return tokens, [slice(first, None), slice(answer_start, None)]

    def with_answers(self, answers: Sequence[Found | None]) -> Self:
        return replace(self, paths=list(map(self.reader.respelled, self.paths, answers)))

    def label_logprobs(self, ballot: Ballot, table: LogprobBounds) -> Job[NDArray[np.float64]]:
        yield from ()
        return table[0]


@dataclass(frozen=True)
class LoggedAnswers(LoggedPaths):
    extractor: Extractor

    @classmethod
    def read(cls, replies: Sequence[Completion], extractor: Extractor, question: str) -> Self:
        extractor = extractor.for_prompt("", question)
        extractor.thoughts = extractor.thoughts.as_shown_by(reply.text for reply in replies)
        paths = []
        for reply in replies:
            _, found = answer_in(reply.text, reply.cut_off, extractor)
            path = Reasoning(reply.text, status_of(found), found, is_cut_off=reply.cut_off)
            if not found:
                path = replace(path, error=CUT_OFF if reply.cut_off else NoAnswer.UNREAD)
            paths.append(path)
        return cls(paths, question, [reply.logprobs for reply in replies], extractor)

    def with_answers(self, answers: Sequence[Found | None]) -> Self:
        pairs = zip(self.paths, answers, strict=True)
        return replace(self, paths=[replace(path, found=found) for path, found in pairs])

    def label_logprobs(self, ballot: Ballot, table: LogprobBounds) -> Job[NDArray[np.float64]]:
        """A log lists a rival label, and not that it would have ended there. It still counts."""
        request = LogRequest(self.logged(), ballot.candidates, ballot.spellings, as_listed=True)
        return np.array((yield request))


AnswerGroup = AnswerPaths | LoggedAnswers
