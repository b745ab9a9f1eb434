"""Asks for a reply under a schema, and reads the JSON value in each path."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, checking
from pyuqfast.kinds.answer import AnswerReader
from pyuqfast.kinds.fields.calls import call_format_of
from pyuqfast.kinds.fields.leaves import key_of
from pyuqfast.kinds.fields.schema import Schema
from pyuqfast.kinds.fields.writing import SchemaWriter
from pyuqfast.method.groups import LoggedPaths, ModelPaths
from pyuqfast.method.member import Member
from pyuqfast.method.path_reader import PathReader
from pyuqfast.method.paths import CUT_OFF, Found, Reasoning, Written, status_of
from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.method.writing import Listener, Writer
from pyuqfast.options import Sampling
from pyuqfast.parsing.endings import CLOSED
from pyuqfast.parsing.json_tree import Node
from pyuqfast.prompts.prompter import Instruction, Question
from pyuqfast.prompts.thoughts import Thoughts
from pyuqfast.records.completions import Completion

_INSTRUCTION = "Reply only with JSON that fits this schema: {}"


@dataclass(frozen=True)
class TypedPath(Reasoning):
    """A path that was read under a schema."""

    tree: Node | None = None  # the valid value in what was `written`


def typed_path(written: Written, schema: Schema, thoughts: Thoughts) -> TypedPath:
    _, after_thought = thoughts.leading(written.text)
    tree, fault = (
        (None, CUT_OFF) if after_thought is None else schema.find(written.text, after_thought)
    )
    found = Found(tree.key, CLOSED, tree.start, tree.end) if tree else None
    return TypedPath(
        written.text,
        status_of(found),
        found,
        written=written,
        sampled=written.draws,
        is_cut_off=written.is_cut_off and not tree,
        error=fault,
        tree=tree,
    )


def read_again(paths: Sequence[Reasoning], schema: Schema, thoughts: Thoughts) -> list[Reasoning]:
    """Read under a schema paths that were first read for a short answer."""
    replies = (path.written or Written(path.said, path.is_cut_off) for path in paths)
    return [typed_path(reply, schema, thoughts) for reply in replies]


def logged_paths(replies: Sequence[Completion], schema: Schema, question: str) -> LoggedPaths:
    thoughts = Thoughts().as_shown_by(reply.text for reply in replies)
    replies = [_as_spelled(reply, schema) if reply.calls else reply for reply in replies]
    written = (Written(reply.text, reply.cut_off) for reply in replies)
    paths: list[Reasoning] = [typed_path(one, schema, thoughts) for one in written]
    return LoggedPaths(paths, question, [reply.logprobs for reply in replies])


def _as_spelled(reply: Completion, schema: Schema) -> Completion:
    """A server rewrites a tool call. Its log-probabilities are of use if their tokens spell it."""
    places = (reply.logprobs or {}).get("content")
    tokens = (place.get("token") for place in places or () if isinstance(place, dict))
    spelled = "".join(token for token in tokens if isinstance(token, str))
    if key_of(schema.find(spelled)[0]) == key_of(schema.find(reply.calls)[0]):
        return reply._replace(text=spelled)
    return reply._replace(text=reply.with_calls, logprobs=None)


def question_for(
    member: Member, question: Question, schema: Schema, has_own_format: bool
) -> Question:
    """Add to a question what the model must know of the schema or the tools."""
    if schema.otherwise:
        note = f"Unless you call a tool: {_INSTRUCTION.format(schema.otherwise.text)}"
        return question._replace(tools=schema.tools, system_note=note)
    if schema.tools:
        return question._replace(tools=schema.tools)

    instruction = _INSTRUCTION.format(schema.text)
    if member.prompter.takes_an_instruction(question) and not has_own_format:
        return question._replace(instruction=Instruction(instruction))
    if '"description": "' in schema.text:  # which a grammar cannot enforce
        return question._replace(system_note=instruction)
    return question


def _for_the_prompt(schema: Schema, prompt: PromptTokens) -> Schema:
    """Give the schema the format in which the prompt's template writes calls."""
    if prompt.begun:
        raise InputError("A reply under a schema cannot be begun: drop the last message.")
    if not prompt.prompt.example_calls:
        return schema
    return replace(schema, call_format=call_format_of(prompt.prompt.example_calls))


class SchemaReader(PathReader):
    """Reads the paths of a prompt whose every reply must fit the schema."""

    def __init__(self, member: Member, question: Question, schema: Schema) -> None:
        super().__init__(member, question)
        self.schema = _for_the_prompt(schema, self)

    def writer(self, sampling: Sampling, to_end: bool, listener: Listener | None = None) -> Writer:
        return SchemaWriter(self, sampling, self.schema, listener)

    def api_options(self) -> dict[str, Any]:
        return self.schema.for_an_api()

    def group(self, paths: list[Reasoning]) -> ModelPaths:
        return ModelPaths(paths, self.prompt.question, self)

    def by_the_rules(self, paths: Sequence[Completion]) -> list[Reasoning]:
        with checking("paths"):
            given = self.checked_paths(paths)
            return self._read([Written(path.with_calls, path.cut_off) for path in given])

    def _read(self, replies: Sequence[Written]) -> list[Reasoning]:
        return [typed_path(reply, self.schema, self.thoughts) for reply in replies]

    def read_given(self, paths: Sequence[Completion]) -> Job[list[Reasoning]]:
        yield from ()
        return self.by_the_rules(paths)

    def read_completed(self, replies: Sequence[Written]) -> Job[list[Reasoning]]:
        yield from ()
        return self._read(replies)

    def read_written(
        self, writer: Writer, seeds: Sequence[str], replies: Sequence[Written]
    ) -> Job[list[Reasoning]]:
        return self.read_completed(replies)


class OptionalCallReader(AnswerReader):
    """For a prompt whose replies may call a tool, or else answer in words."""

    def __init__(self, member: Member, question: Question, schema: Schema) -> None:
        super().__init__(member, question)
        self.schema = _for_the_prompt(schema, self)

    def writer(self, sampling: Sampling, to_end: bool, listener: Listener | None = None) -> Writer:
        if self.schema.otherwise:
            return SchemaWriter(self, sampling, self.schema, listener)
        return super().writer(sampling, True, listener)

    def api_options(self) -> dict[str, Any]:
        return self.schema.for_an_api()

    def in_another_form(self, reply: Written) -> Reasoning | None:
        path = typed_path(reply, self.schema, self.thoughts)
        if not (path.tree or self.schema.calls_in(self.thoughts.split(reply.text)[1])):
            return None
        # Most paths may yet turn out to be text. Among those, a call is a path with no answer.
        answerless = self.cut(self.extractor.with_cue(reply.text), "no_answer", None)
        answerless = replace(answerless, written=reply, sampled=reply.draws, error=path.error)
        return TypedPath(**vars(answerless), tree=path.tree)


TypedReader = SchemaReader | OptionalCallReader


def calls_schema(reader: PathReader) -> Schema | None:
    """Return the schema of the calls that this reader's replies may make, if they may."""
    return reader.schema if isinstance(reader, TypedReader) and reader.schema.tools else None
