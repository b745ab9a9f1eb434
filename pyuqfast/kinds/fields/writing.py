"""Has the model write paths that fit a schema, after any thought of its own."""

from dataclasses import replace

from pyuqfast.engine.grammar import Grammar
from pyuqfast.engine.requests import Job
from pyuqfast.kinds.fields.schema import Schema
from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.method.writing import Listener, Unfinished, Writer
from pyuqfast.options import Sampling
from pyuqfast.prompts.thoughts import closed


class SchemaWriter(Writer):
    def __init__(
        self, prompt: PromptTokens, sampling: Sampling, schema: Schema, listener: Listener | None
    ) -> None:
        super().__init__(prompt, sampling, None, listener, prompt.vocabulary.around_numbers)
        self._schema = schema

    def _write(self, growing: list[Unfinished], stats_follow: bool) -> Job[None]:
        yield from self._think(growing)
        if self._schema.is_optional and self._schema.otherwise:
            again = yield from self._write_freely(growing, self._schema.otherwise)
            yield from self._write_under(self._schema.otherwise, again)
        else:
            yield from self._write_under(self._schema, growing)

    def _with_room(self, paths: list[Unfinished]) -> list[Unfinished]:
        return [path for path in paths if path.draws < self._limit]

    def _think(self, paths: list[Unfinished]) -> Job[None]:
        """Let a thinking model write its thought. Anything else that it begins is taken back."""
        thoughts = self._prompt.thoughts
        closings = tuple(marks.closing for marks in thoughts.families)
        is_skipped = self._prompt.prompt.text.rstrip().endswith(closings)
        if not (thoughts.opened or (thoughts.expected and not is_skipped)):
            return

        def has_thought(text: str) -> bool:
            opened, end = thoughts.leading(text)
            return end is not None and bool(opened or not thoughts.may_open(text))

        budget = self._sampling.max_thinking_tokens
        if limit := self._limit if budget is None else min(budget, self._limit):
            every_token = self._vocabulary.everything
            request = replace(
                self._request, limit=limit, pause_after=every_token, likely_ends=closings
            )
            yield from self._draw(paths, request, has_thought, is_heard=False)

        for path in paths:
            opened, end = thoughts.leading(path.text)
            if opened is None:
                self._rewrite(path, "")
            elif end is not None:
                after_the_mark = opened.to_reply.partition(opened.closing)[2]
                self._rewrite(path, path.text[:end] + after_the_mark)
            elif path.draws < self._limit:
                self._rewrite(path, closed(path.text, opened))

    def _write_freely(self, paths: list[Unfinished], form: Schema) -> Job[list[Unfinished]]:
        """Return the paths that neither call a tool nor have the form, ready to begin again."""
        paths = self._with_room(paths)
        before = [(path.text, path.draws) for path in paths]
        if paths:
            yield from self._draw(paths, self._request, self._is_over, self._limit, is_heard=False)

        again = []
        for path, (thought, draws) in zip(paths, before, strict=True):
            reply = path.text[len(thought) :].strip()
            is_a_call = self._schema.call_format.mark_in(reply) or self._schema.calls_in(reply)
            tree, _ = form.find(reply)
            has_the_form = tree and tree.end - tree.start == len(reply)
            if not (is_a_call or has_the_form):
                self._rewrite(path, thought)
                path.seed = f"{path.seed} again"
                path.draws = draws
                again.append(path)
        return again

    def _write_under(self, schema: Schema, paths: list[Unfinished]) -> Job[None]:
        """A call that is not JSON is begun for the model, and checked when it is finished."""
        paths = self._with_room(paths)
        if not paths:
            return
        is_json = schema.call_format.is_json
        grammar = Grammar(schema, self._vocabulary.for_grammars) if is_json else None
        opening = schema.call_format.opening + ("" if is_json else schema.only_tool)
        for path in paths:
            path.may_stop = True  # where the grammar says so
            if opening:
                self._rewrite(path, path.text + opening)

        limit = self._limit - min(path.draws for path in paths)
        request = replace(self._request, limit=limit, grammar=grammar)
        yield from self._draw(paths, request, self._is_over, self._limit)
