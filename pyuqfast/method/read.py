"""Reads each path's answer, and cuts the path where that answer begins."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pyuqfast import _checks
from pyuqfast.errors import InputError, InputTypeError, checking
from pyuqfast.kinds.answer.extract import DEFAULT_CUE, Extractor, Found
from pyuqfast.kinds.answer.refusals import is_refusal
from pyuqfast.kinds.answer.statement import as_statement
from pyuqfast.kinds.fields.schema import Schema
from pyuqfast.measures.statistics import sigmoid
from pyuqfast.method.member import Member
from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.parsing.endings import CLOSED
from pyuqfast.parsing.json_tree import Node
from pyuqfast.parsing.reading import sentence_end
from pyuqfast.prompts.chat import begun_reply
from pyuqfast.prompts.prompter import Question
from pyuqfast.prompts.vocabulary import common_length
from pyuqfast.records.completions import Completion

CUT_OFF = "It was cut off before its answer."
REFUSED = "It declines to answer."
_HEDGED = "It gives several answers."


class Written(NamedTuple):
    """A reply as the model wrote it, with no cue added and nothing dropped."""

    text: str
    is_cut_off: bool
    tokens: list[int] | None = None  # the prompt's tail and its own, if it was sampled here
    draws: int = 0  # the tokens that the model wrote for it


@dataclass(frozen=True)
class Reasoning:
    """A path, cut where its answer begins."""

    text: str
    status: str
    found: Found | None
    # For a model that scores it: the prompt's tail, and the path's tokens that lie before the cut.
    stem: list[int] = field(default_factory=list)
    rest: str = ""  # the text between those tokens and the cut
    gap: str = ""  # the space, if any, that goes between the cut and an answer
    drawn: list[int] | None = None  # like `stem`, but to the path's end, if it was sampled
    sampled: int = 0  # the number of tokens that the model wrote for it
    probe_logit: float | None = None
    is_cut_off: bool = False  # by the limit on its tokens
    said: str = ""  # its text with no cue added
    is_unread: bool = False  # by the rules, so that a model is to be asked
    is_guess: bool = False  # its answer is a label that it never named, so it casts no vote
    error: str | None = None  # why it has no answer
    written: Written | None = None
    is_typed: bool = False  # whether it was read under a schema
    tree: Node | None = None  # the valid JSON in `written`, if there is a schema
    # Of a field: all its path's tokens, and the spans of them that a probe reads.
    rows: tuple[list[int], list[slice]] | None = None

    @property
    def answer(self) -> str | None:
        return self.found.answer if self.found else None

    @property
    def spelling(self) -> str:
        return self.text[self.found.start : self.found.end].lstrip() if self.found else ""

    @property
    def probe(self) -> float:
        """The probability that its answer is right: 0 if it has none."""
        return 0.0 if self.probe_logit is None else sigmoid(self.probe_logit)

    def with_label(self, label: str, *, is_guess: bool = False) -> "Reasoning":
        """For a path that ends on its cue."""
        text = self.text + (label + "}" if self.text.endswith("{") else " " + label)
        found = Found(label, "label", len(self.text), len(text.removesuffix("}")))
        return replace(self, text=text, status="forced", found=found, is_guess=is_guess)


def checked_paths(texts: Iterable[str | Completion]) -> list[Completion]:
    if isinstance(texts, (str, bytes, dict)) or not isinstance(texts, Iterable):
        raise InputTypeError(f"paths must be a list of strings, not {type(texts).__name__}.")
    paths = [text if isinstance(text, Completion) else Completion(text) for text in texts]
    if not paths:
        raise InputError("There are no paths: give at least one.")
    if len(paths) > _checks.MAX_PATHS:
        raise InputError(f"There are {len(paths):,} paths; the limit is {_checks.MAX_PATHS:,}.")
    for i, path in enumerate(paths):
        _checks.text(f"Path {i}", path.text)
    return paths


def answer_in(path: Completion, extractor: Extractor) -> tuple[str, Found | None]:
    """A path that was cut off inside its answer loses that, since "1" may have been "18"."""
    if not path.cut_off:
        return path.text, extractor.find(path.text, ended=True)
    found = extractor.find(path.text)
    return (
        (path.text[: found.start], None) if found and not found.complete_at else (path.text, found)
    )


def named_answer(answer: object, extractor: Extractor) -> Reasoning:
    """An answer that the user names, as a path that holds nothing else."""
    text = _checks.text("answer", as_statement(answer))
    reading = extractor.reader.read(text, alone=True)
    if reading is None or reading.answer is None:
        kind = "among the labels" if extractor.labels else f"of the type {extractor.answer_type!r}"
        raise InputError(f"{answer!r} is not an answer {kind}.")
    if text[(sentence_end(text, reading.end) or (0, len(text)))[1] :].strip():
        raise InputError("answer has several sentences: give only the short answer to be scored.")
    if not isinstance(answer, str) and text != reading.answer:  # 5.0 is spelled 5
        return named_answer(reading.answer, extractor)
    span = reading.start, reading.end
    return Reasoning(
        text, "ok", Found(reading.answer, reading.kind, *span, qualifier=reading.qualifier)
    )


def typed_path(written: Written, schema: Schema, extractor: Extractor) -> Reasoning:
    """A reply whose answer is a JSON value."""
    first = extractor.thoughts.leading(written.text)[1]
    tree, fault = (None, CUT_OFF) if first is None else schema.find(written.text, first)
    found = Found(tree.key, CLOSED, tree.start, tree.end) if tree else None
    path = Reasoning(
        written.text,
        status_of(found),
        found,
        written=written,
        tree=tree,
        error=fault,
        is_typed=True,
    )
    return replace(path, sampled=written.draws, is_cut_off=written.is_cut_off and not tree)


def status_of(found: Found | None) -> str:
    return "no_answer" if found is None else "ok" if found.cued else "uncued"


class PathReader(PromptTokens):
    """For the paths of one prompt."""

    def __init__(self, member: Member, question: Question) -> None:
        super().__init__(member, question)
        self.schema = question.schema
        if self.schema and self.prompt.call_format:
            self.schema = replace(self.schema, call_format=self.prompt.call_format)
        self.openness: float | None = None  # how open-ended the model finds the prompt, once asked
        begun = begun_reply(self.prompt.messages) if self.prompt.messages else ""
        begun += self.prompt.joiner if begun else ""
        self.extractor = member.extractor.for_prompt(self.prompt.text, self.prompt.question, begun)

    @functools.cached_property
    def expects_short_answer(self) -> bool:
        """Whether the prompt or the options say that there is one."""
        extractor = self.extractor
        is_named = (
            extractor.labels or extractor.answer_type != "auto" or extractor.cue != DEFAULT_CUE
        )
        return bool(self.prompt.instructed or is_named or extractor.reader.among_options)

    def typed(self, written: Written) -> Reasoning | None:
        """None if the reply is to be read for a short answer."""
        if not self.schema:
            return None
        path = typed_path(written, self.schema, self.extractor)
        if not self.schema.is_optional:
            return path
        if not (path.tree or self.schema.calls_in(self.extractor.thoughts.split(written.text)[1])):
            return None
        # Most paths may yet turn out to be text. Among those, a call is a path with no answer.
        answerless = self.cut(self.extractor.with_cue(written.text), "no_answer", None)
        return replace(
            answerless,
            written=written,
            tree=path.tree,
            error=path.error,
            sampled=written.draws,
            is_typed=True,
        )

    @checking("paths")
    def given(self, texts: Iterable[str | Completion]) -> list[Reasoning]:
        paths = checked_paths(texts)
        for i, path in enumerate(paths):
            self.member.prompter.refuse_far_too_long(f"Path {i}", path.text)
        return [
            self.typed(Written(path.with_calls, path.cut_off))
            or self.of_text(*answer_in(path, self.extractor), is_cut_off=path.cut_off)
            for path in self._after_prompt(paths)
        ]

    def completed(self, completions: list[Completion]) -> Iterator[Reasoning]:
        """The paths that an outside server has just written."""
        for completion in self._after_prompt(completions):
            _checks.text("A sampled path", completion.text)
            count = len(self._words.encode(completion.with_calls))
            written = Written(completion.with_calls, completion.cut_off, draws=count)
            if not (path := self.typed(written)):
                text, found = answer_in(completion, self.extractor)
                text = text[: found.complete_at if found else None]
                path = self.of_text(text, found, is_cut_off=completion.cut_off)
            yield replace(path, sampled=count, written=written)

    def _after_prompt(self, paths: list[Completion]) -> list[Completion]:
        return self.extractor.thoughts.going_on(paths, self.prompt.text)

    def of_text(
        self,
        text: str,
        found: Found | None,
        drawn: list[int] | None = None,
        *,
        is_cut_off: bool = False,
    ) -> Reasoning:
        """With no answer, it ends on a cue. `drawn` are the text's tokens, if it was sampled."""
        path = Reasoning(
            text, status_of(found), found, drawn=drawn, said=text, is_cut_off=is_cut_off
        )
        if found:
            return self.recut(path, text, path.status, found)
        error = CUT_OFF if is_cut_off else self._why_no_model_may_read(text)
        return replace(self.answerless(path), is_unread=not error, error=error)

    def _why_no_model_may_read(self, text: str) -> str | None:
        """A model that is asked for the answer of such a reply would make one up."""
        if self.extractor.is_hedged(text):
            return _HEDGED
        if is_refusal(self.extractor.reply_in(text)[1], self.prompt.question):
            return REFUSED
        return None

    def answerless(self, path: Reasoning) -> Reasoning:
        cued = self.extractor.with_cue(path.said)
        return self.recut(
            path, cued if path.drawn is None else self.spaced(cued), "no_answer", None
        )

    def recut(self, path: Reasoning, text: str, status: str, found: Found | None) -> Reasoning:
        """The same path with another answer, and perhaps another end."""
        drawn = path.drawn
        drawn = (
            drawn
            if drawn is None or (found and path.text == text)
            else self.tokens_for(text, drawn)
        )
        cut = vars(self.cut(text, status, found, drawn))
        names = "text", "status", "found", "stem", "rest", "gap", "drawn"
        return replace(path, is_unread=False, **{name: cut[name] for name in names})

    def respelled(self, path: Reasoning, found: Found | None) -> Reasoning:
        """The path with an answer that has kept the words around it, and so may begin earlier."""
        if not (found and path.found) or found.start == path.found.start:
            return replace(path, found=found)
        return self.recut(path, path.text, path.status, found)

    def up_to_answer(self, path: Reasoning) -> tuple[list[int], int]:
        """The prompt's tail and the path to its answer's end, and where the path begins."""
        assert path.found
        text = path.text[: path.found.end]
        if path.drawn is None:
            tokens = self.tokens_for(self.spaced(text), self.tail)
        else:
            tokens, rest = self.split(text, path.drawn)
            if rest:  # the answer ends inside a token, or was chosen for the path
                tokens = (
                    self.tokens_for(text, path.drawn)
                    if tokens == path.drawn
                    else path.drawn[: len(tokens) + 1]
                )
        self.check_fits("The prompt with a path", len(tokens))
        return tokens, min(common_length([tokens, self.tail]), len(tokens) - 1)

    def cut(
        self, text: str, status: str, found: Found | None, tokens: list[int] | None = None
    ) -> Reasoning:
        """`tokens` are those that the text was sampled as, if it was."""
        lead = self.spaced(text).removesuffix(text) if tokens is None else ""
        reasoning = lead + text[: found.start if found else None]
        gap = "" if text.endswith("{") else " "
        if found:
            spelled = text[found.start : found.end]
            gap = spelled[: len(spelled) - len(spelled.lstrip())]
        if reasoning == lead:
            reasoning, gap = "", lead + gap
        if tokens is None:
            stem, rest = self.tokens_for(reasoning, self.tail), ""
        else:
            stem, rest = self.split(reasoning, tokens)
        self.check_fits("The prompt with a path", len(stem))
        return Reasoning(text, status, found, stem, rest, gap, tokens)
