"""Cuts a path where its answer begins, by the rules alone."""

import functools
from dataclasses import replace
from enum import StrEnum

from pyuqfast import _checks
from pyuqfast.errors import InputError
from pyuqfast.kinds.answer.extract import DEFAULT_CUE, Extractor, extractor_for
from pyuqfast.kinds.answer.refusals import is_refusal
from pyuqfast.kinds.answer.statement import as_statement
from pyuqfast.method.member import Member
from pyuqfast.method.paths import CUT_OFF, Found, Reasoning, status_of
from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.parsing.reading import sentence_end
from pyuqfast.prompts.prompter import Question
from pyuqfast.prompts.vocabulary import common_length


class NoAnswer(StrEnum):
    """Why a path has no answer."""

    REFUSED = "It declines to answer."
    HEDGED = "It gives several answers."
    NOT_STATED = "It states no short answer."
    OPEN_ENDED = "The prompt asks for no short answer."
    UNREAD = "Its answer is not unmistakable, and there is no model to ask."


def answer_in(text: str, is_cut_off: bool, extractor: Extractor) -> tuple[str, Found | None]:
    """A path that was cut off inside its answer loses that, since "1" may have been "18"."""
    found = extractor.find(text, ended=not is_cut_off)
    if is_cut_off and found and not found.complete_at:
        return text[: found.start], None
    return text, found


def named_answer(answer: object, extractor: Extractor) -> Reasoning:
    """Make a path that holds nothing but an answer which the user names."""
    text = _checks.text("answer", as_statement(answer))
    reading = extractor.reader.read(text, alone=True)
    if reading is None or reading.answer is None:
        kind = "among the labels" if extractor.labels else f"of the type {extractor.answer_type!r}"
        raise InputError(f"{answer!r} is not an answer {kind}.")
    full_stop = sentence_end(text, reading.end)
    if full_stop and text[full_stop[1] :].strip():
        raise InputError("answer has several sentences: give only the short answer to be scored.")
    if not isinstance(answer, str) and text != reading.answer:  # 5.0 is spelled 5
        return named_answer(reading.answer, extractor)
    found = Found(
        reading.answer, reading.kind, reading.start, reading.end, qualifier=reading.qualifier
    )
    return Reasoning(text, "ok", found)


def with_label(path: Reasoning, label: str, *, is_guess: bool = False) -> Reasoning:
    """Write a label after a path that ends on its cue."""
    text = path.text + (f"{label}}}" if path.text.endswith("{") else f" {label}")
    found = Found(label, "label", len(path.text), len(text.removesuffix("}")))
    return replace(path, text=text, status="forced", found=found, is_guess=is_guess)


class Cutter(PromptTokens):
    """Cuts the paths of one prompt where their answers begin."""

    def __init__(self, member: Member, question: Question) -> None:
        super().__init__(member, question)
        extractor = extractor_for(member.answers, member.thoughts)
        self.extractor = extractor.for_prompt(self.prompt.text, self.prompt.question, self.begun)
        self.openness: float | None = None  # how open-ended the model finds the prompt, once asked

    @functools.cached_property
    def expects_short_answer(self) -> bool:
        """Whether the prompt or the options say that there is one."""
        extractor = self.extractor
        has_a_type = bool(extractor.labels) or extractor.answer_type != "auto"
        is_asked_for = self.prompt.instructed or extractor.reader.among_options
        return (
            self.prompt.is_a_question or is_asked_for or has_a_type or extractor.cue != DEFAULT_CUE
        )

    def of_text(
        self,
        text: str,
        found: Found | None,
        drawn: list[int] | None = None,
        *,
        is_cut_off: bool = False,
    ) -> Reasoning:
        """Cut a text at its answer, or else end it on a cue. `drawn` are its sampled tokens."""
        status = status_of(found)
        path = Reasoning(text, status, found, drawn=drawn, said=text, is_cut_off=is_cut_off)
        if found:
            return self.recut(path, text, status, found)
        error = CUT_OFF if is_cut_off else self._why_no_model_may_read(text)
        return replace(self.answerless(path), is_unread=not error, error=error)

    def _why_no_model_may_read(self, text: str) -> NoAnswer | None:
        """A model that is asked for the answer of such a reply would make one up."""
        if self.extractor.is_hedged(text):
            return NoAnswer.HEDGED
        if is_refusal(self.extractor.reply_in(text)[1], self.prompt.question):
            return NoAnswer.REFUSED
        return None

    def answerless(self, path: Reasoning) -> Reasoning:
        """End the path on a cue, after which any answer can be scored."""
        cued = self.extractor.with_cue(path.said)
        text = cued if path.drawn is None else self.spaced(cued)
        return self.recut(path, text, "no_answer", None)

    def recut(self, path: Reasoning, text: str, status: str, found: Found | None) -> Reasoning:
        """Give the path another answer, and perhaps another end."""
        drawn = path.drawn
        if drawn is not None and not (found and path.text == text):
            drawn = self.tokens_for(text, drawn)
        cut = self.cut(text, status, found, drawn)
        return replace(
            path,
            text=text,
            status=status,
            found=found,
            stem=cut.stem,
            rest=cut.rest,
            gap=cut.gap,
            drawn=drawn,
            is_unread=False,
        )

    def respelled(self, path: Reasoning, found: Found | None) -> Reasoning:
        """Give the path an answer that has kept the words around it, and so may begin earlier."""
        if not (found and path.found) or found.start == path.found.start:
            return replace(path, found=found)
        return self.recut(path, path.text, path.status, found)

    def cut(
        self, text: str, status: str, found: Found | None, drawn: list[int] | None = None
    ) -> Reasoning:
        """`drawn` are the tokens that the text was sampled as, if it was."""
        lead = self.spaced(text).removesuffix(text) if drawn is None else ""
        if found:
            reasoning = text[: found.start]
            spelled = text[found.start : found.end]
            gap = spelled.removesuffix(spelled.lstrip())
        else:
            reasoning = text
            gap = "" if text.endswith("{") else " "
        if reasoning:
            reasoning = lead + reasoning
        else:
            gap = lead + gap

        if drawn is None:
            stem = self.tokens_for(reasoning, self.tail)
            rest = ""
        else:
            stem, rest = self.split(reasoning, drawn)
        self.check_fits("The prompt with a path", len(stem))
        return Reasoning(text, status, found, stem, rest, gap, drawn)

    def up_to_answer(self, path: Reasoning) -> tuple[list[int], int]:
        """Return the prompt's tail and the path to its answer's end, and where the path begins."""
        assert path.found
        text = path.text[: path.found.end]
        if path.drawn is None:
            tokens = self.tokens_for(self.spaced(text), self.tail)
        else:
            tokens, rest = self.split(text, path.drawn)
            if rest and tokens == path.drawn:  # the answer was chosen for the path
                tokens = self.tokens_for(text, path.drawn)
            elif rest:  # it ends inside a token
                tokens = path.drawn[: len(tokens) + 1]
        self.check_fits("The prompt with a path", len(tokens))
        return tokens, min(common_length([tokens, self.tail]), len(tokens) - 1)
