"""Reads the short answers of a prompt's paths: by the rules, by forcing one, or by the model."""

from collections.abc import Sequence
from dataclasses import replace

from pyuqfast.engine.requests import Job, Tokens
from pyuqfast.errors import checking
from pyuqfast.kinds.answer import model_reading
from pyuqfast.kinds.answer.cutting import Cutter, answer_in
from pyuqfast.kinds.answer.groups import AnswerPaths
from pyuqfast.kinds.answer.voting import ballot_of, with_words_kept
from pyuqfast.measures.similarity import Similarity
from pyuqfast.method.path_reader import PathReader
from pyuqfast.method.paths import Reasoning, Written
from pyuqfast.method.writing import Listener, Unfinished, Writer
from pyuqfast.options import Sampling
from pyuqfast.records.completions import Completion

_FORCED_TOKENS = 16  # for an answer after a forced cue


class AnswerReader(Cutter, PathReader):
    def in_another_form(self, reply: Written) -> Reasoning | None:
        """Let a subclass read a reply that is no short answer, such as a call of a tool."""
        return None

    @property
    def likely_scored(self) -> Tokens:
        may_be_a_number = self.extractor.answer_type in ("auto", "number")
        return (
            self.vocabulary.around_numbers if may_be_a_number and not self.extractor.labels else ()
        )

    def writer(self, sampling: Sampling, to_end: bool, listener: Listener | None = None) -> Writer:
        has_answered = None if to_end else self.extractor.is_over
        return Writer(self, sampling, has_answered, listener, self.likely_scored)

    def group(self, paths: list[Reasoning]) -> AnswerPaths:
        return AnswerPaths(paths, self.prompt.question, self)

    def votes(self, paths: Sequence[Reasoning], similarity: Similarity) -> Job[list[str | None]]:
        answers, _ = with_words_kept(paths, None)
        voters = [replace(path, found=found) for path, found in zip(paths, answers, strict=True)]
        ballot = yield from ballot_of(self.group(voters), similarity)
        return ballot.votes

    def by_the_rules(self, paths: Sequence[Completion]) -> list[Reasoning]:
        """Read given paths. Those in prose are left unread."""
        read = []
        with checking("paths"):
            for given in self.checked_paths(paths):
                path = self.in_another_form(Written(given.with_calls, given.cut_off))
                if path is None:
                    text, found = answer_in(given.text, given.cut_off, self.extractor)
                    path = self.of_text(text, found, is_cut_off=given.cut_off)
                read.append(path)
        return read

    def read_given(self, paths: Sequence[Completion]) -> Job[list[Reasoning]]:
        return model_reading.read(self, self.by_the_rules(paths))

    def read_completed(self, replies: Sequence[Written]) -> Job[list[Reasoning]]:
        paths = []
        for reply in replies:
            path = self.in_another_form(reply)
            if path is None:
                text, found = answer_in(reply.text, reply.is_cut_off, self.extractor)
                text = text[: found.complete_at] if found else text
                path = self.of_text(text, found, is_cut_off=reply.is_cut_off)
            paths.append(replace(path, sampled=reply.draws, written=reply))
        return model_reading.read(self, paths)

    def read_written(
        self, writer: Writer, seeds: Sequence[str], replies: Sequence[Written]
    ) -> Job[list[Reasoning]]:
        paths: dict[int, Reasoning] = {}
        unfinished: dict[int, Unfinished] = {}
        is_cut_off = [x.is_cut_off and not self.extractor.is_over(x.text) for x in replies]
        for i, reply in enumerate(replies):
            if other := self.in_another_form(reply):
                paths[i] = replace(other, sampled=reply.draws, written=reply)
                continue
            outcome = self._read_one(seeds[i], reply, is_cut_off[i], writer.writes_to_the_end)
            if isinstance(outcome, Unfinished):
                unfinished[i] = outcome
            else:
                paths[i] = replace(outcome, sampled=reply.draws, written=reply)

        begun = {i: path.text for i, path in unfinished.items()}
        if unfinished:
            yield from writer.go_on([*unfinished.values()], _FORCED_TOKENS, self.extractor.is_over)
        for i, forced in unfinished.items():
            path = self._forced(forced, begun[i])
            paths[i] = replace(path, is_cut_off=is_cut_off[i], written=replies[i])
        return (yield from model_reading.read(self, [paths[i] for i in range(len(replies))]))

    def _read_one(
        self, seed: str, reply: Written, is_cut_off: bool, is_whole: bool
    ) -> Reasoning | Unfinished:
        """Read a sampled path, or return it as one whose answer the model must still write."""
        extractor = self.extractor
        text = reply.text
        tokens = reply.tokens or []
        # A path that was written only up to its answer has had no chance to take that back.
        found = extractor.find(text)
        if is_whole or not (found and found.complete_at):
            found = extractor.find(text, ended=not is_cut_off)
        if found and is_cut_off:  # inside its answer, where "1" may have been "18"
            return Unfinished(seed, tokens, text, reply.draws, may_stop=True)

        if found:
            text = extractor.own_text(text)[: found.complete_at]
        path = self.of_text(text, found, tokens, is_cut_off=is_cut_off)
        # Only a prompt that asked for an answer may force one. With labels, the table chooses.
        is_asked_for = self.prompt.instructed or extractor.reader.among_options
        if path.is_unread and is_asked_for and not extractor.labels:
            return Unfinished(seed, path.drawn or [], path.text, reply.draws)
        return path

    def _forced(self, path: Unfinished, begun: str) -> Reasoning:
        if found := self.extractor.find(path.text):
            cut = self.cut(path.text[: found.complete_at], "forced", found, path.tokens)
        else:
            cut = self.cut(self.extractor.with_cue(begun), "no_answer", None, path.tokens)
        return replace(cut, sampled=path.draws)
