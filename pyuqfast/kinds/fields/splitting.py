"""A JSON reply. Each field is one part: it is voted on, and scored under every path up to there."""

import functools
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyuqfast.engine.requests import Job, TokenReading, TokenStatsRequest
from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate, Field, Path
from pyuqfast.kinds.answer.cues import before_space
from pyuqfast.kinds.answer.extract import Found
from pyuqfast.kinds.fields.leaves import MISSING, Leaf, leaves, most_agreed
from pyuqfast.kinds.fields.schema import MAX_FIELDS, Schema
from pyuqfast.method import scoring
from pyuqfast.method.conclude import no_answer
from pyuqfast.method.events import Spelling, check_total
from pyuqfast.method.groups import Group, LoggedPaths, LogprobBounds, ModelPaths
from pyuqfast.method.member import ProbeFacts
from pyuqfast.method.read import Reasoning
from pyuqfast.method.reply_tokens import Tokenised
from pyuqfast.method.steps import Method, Part
from pyuqfast.method.vote import ABSENT, Ballot
from pyuqfast.options import Scoring
from pyuqfast.parsing.endings import CLOSED
from pyuqfast.parsing.json_tree import Node, dumps

_MOST_TIED = 3  # objects that are scored, of those that agree equally with the others
_MOST_OPTIONS = 256
_NUMBERS = "mean", "std", "nll", "mean_bounds", "vote_share", "measures"
# Before a field that may be left out: a stem, its rest, and the texts that add it and skip it.
_Choice = tuple[list[int], str, tuple[str, str]]


@dataclass(frozen=True)
class FieldPaths(ModelPaths):
    """A path with no `stem` has no place for the field, so its value has a probability of 0."""

    choices: dict[int, _Choice]  # by path. There are none if every path writes the field.
    absent: str = MISSING  # the value that the field has where it is left out

    @property
    def probe(self) -> ProbeFacts | None:
        return self.reader.member.probe_of("fields")

    def token_readings(self) -> Job[list[list[TokenReading]]]:
        """At the tokens of each path's own value."""
        rows = [path.rows for path in self.paths if path.rows]
        stems = [tokens[: value.start] for tokens, (_, value) in rows]
        texts = [tokens[value] for tokens, (_, value) in rows]
        return (yield TokenStatsRequest(self.reader.prefix, stems, texts)) if rows else [[]]

    def table(self, ballot: Ballot, **how: bool) -> Job[LogprobBounds | None]:
        table = np.full((2, len(self.paths), len(ballot.candidates)), -math.inf)
        if placed := [i for i, path in enumerate(self.paths) if path.stem]:
            filling = scoring.TableScorer(self.reader, ballot).fill(
                [self.paths[i] for i in placed], **how
            )
            table[:, placed] = yield from filling
        left_out = np.array([[0 if _lacks_it(p) else -math.inf for p in self.paths]] * 2)
        if self.choices:
            shares = yield from scoring.shares(self.reader, [*self.choices.values()])
            table[:, [*self.choices]] += shares[..., :1]
            left_out[:, [*self.choices]] = shares[..., 1]
        if self.absent in ballot.candidates:  # a default may also be spelled out
            column = table[:, :, ballot.candidates.index(self.absent)]
            column[:] = left_out if self.absent == MISSING else np.logaddexp(column, left_out)
            check_total(np.exp(table[0]).sum(1).max())
            column.clip(max=0, out=column)
        return table


def _lacks_it(path: Reasoning) -> bool:
    return path.found is not None and path.found.kind == ABSENT


def _lengths(paths: Sequence[Reasoning], ballot: Ballot) -> LogprobBounds:
    """Once a path has written its list, the length is certain. So `mean` is the vote's share."""
    table = [[0 if p.answer == x else -math.inf for x in ballot.candidates] for p in paths]
    return np.array([table] * 2, dtype=float)


class LengthPaths(FieldPaths):
    def table(self, ballot: Ballot, **_: bool) -> Job[LogprobBounds | None]:
        yield from ()
        return _lengths(self.paths, ballot)


class LoggedLengths(LoggedPaths):
    def table(self, ballot: Ballot, **_: bool) -> Job[LogprobBounds | None]:
        yield from ()
        return _lengths(self.paths, ballot) if any(self.logprobs) else None


class Splitter:
    """Cuts one model's replies at each field."""

    def __init__(self, whole: Group, schema: Schema) -> None:
        self._whole, self._is_call = whole, schema.tools is not None
        is_native = self._is_call and isinstance(whole, ModelPaths)
        self._is_json = not is_native or (whole.reader.schema or schema).call_format.is_json
        self._tokenised = functools.cache(self._tokenise)

    def _tokenise(self, i: int) -> Tokenised:
        written = self._whole.paths[i].written
        assert written
        return Tokenised(self._whole.reader, written.text, written.tokens)

    def best(self) -> list[Reasoning]:
        """The paths whose objects agree most with the others."""
        valid = {p.tree: p for p in sorted(self._whole.paths, key=_text) if p.tree}
        return [valid[tree] for tree in most_agreed([*valid])[:_MOST_TIED]] if valid else []

    def root(self, tree: Node) -> Node:
        """A lone tool call stands for the list that holds it."""
        calls = tree.members if self._is_call and isinstance(tree.members, list) else []
        return calls[0] if len(calls) == 1 else tree

    def parts(self, own: Reasoning) -> dict[str, tuple[Leaf, Part]]:
        assert own.tree
        found = leaves(own.tree, [path.tree for path in self._whole.paths])
        if len(some := [*itertools.islice(found, MAX_FIELDS + 1)]) > MAX_FIELDS:
            raise InputError(
                f"The reply has over {MAX_FIELDS:,} fields: split the schema.", "schema"
            )
        lead = "" if self.root(own.tree) is own.tree else "[0]."
        if lead and all(other is None or other.value == 1 for other in some[-1].others):
            some.pop()  # the number of calls, where no path makes more than one
        return {
            leaf.name.removeprefix(lead): (
                leaf,
                Part([self._group(leaf)], _at(own, leaf.own, leaf.keys[0]), self._options(leaf)),
            )
            for leaf in some
        }

    def _options(self, leaf: Leaf) -> Sequence[Spelling]:
        """An enum's values are candidates whether or not a path wrote them."""
        keys = leaf.own.options if leaf.own and self._is_json and self._whole.has_model else ()
        return [Spelling(key, key, _kind(json.loads(key))) for key in keys[:_MOST_OPTIONS]]

    def _group(self, leaf: Leaf) -> Group:
        whole = self._whole
        paths = [*map(_at, whole.paths, leaf.others, leaf.keys[1:])]
        if isinstance(whole, LoggedPaths):
            kind = LoggedLengths if leaf.is_length else LoggedPaths
            return kind(paths, whole.extractor, whole.question, whole.logprobs)
        parents, choices = (self._is_json and leaf.parents) or [None] * len(paths), {}
        pairs = [*zip([leaf.parent, *parents], [leaf.own, *leaf.others], strict=True)]
        has_it = [parent for parent, node in pairs if parent and node]
        lacks_it = [parent for parent, node in pairs if parent and not node]
        for i, (path, parent) in enumerate(zip(paths, parents, strict=True)):
            if not path.found:
                continue
            tokens, span = self._tokenised(i), (path.found.start, path.found.end)
            if parent and lacks_it:
                at, texts = _gap(path.text, parent, str(leaf.label), has_it[0])
                choices[i] = *tokens.before(at), texts
            if not _lacks_it(path):
                stem, rest = tokens.before(span[0])
            elif parent:
                stem, rest, span = choices[i][0], choices[i][1] + texts[0], (at - 1, at)
            else:
                stem, rest, span = [], "", (len(path.text) - 1, len(path.text))
            value = tokens.span(*span)
            rows = tokens.tokens, [slice(max(value.start - 1, 0), max(value.start, 1)), value]
            gap = " " if _lacks_it(path) or path.text[span[0]] == " " else ""
            paths[i] = replace(path, stem=stem, rest=rest, gap=gap, rows=rows)
        return (LengthPaths if leaf.is_length else FieldPaths).of(
            whole.reader, paths, choices, leaf.absent
        )


def _text(path: Reasoning) -> str:
    return path.written.text if path.written else path.text


def _kind(value: Any) -> str:
    return "json_number" if type(value) in (int, float) else CLOSED


def _at(path: Reasoning, node: Node | None, key: str) -> Reasoning:
    """The path, with one of its values as its answer. One that is not valid casts no vote."""
    text, found = _text(path), Found(key, ABSENT, 0, 0) if path.tree else None
    if node:
        found = Found(key, _kind(node.value), before_space(text, node.start), node.end)
    drawn = path.written.tokens if path.written else None
    return Reasoning(text, "ok" if found else "no_answer", found, drawn=drawn)


def _gap(text: str, parent: Node, label: str, model: Node) -> tuple[int, tuple[str, str]]:
    """Where an object has a field, or would have it as `model` does; and what adds or skips it."""
    assert isinstance(parent.members, dict) and isinstance(model.members, dict)
    members, order = parent.members, parent.members if label in parent.members else model.members
    earlier, nodes = set(itertools.takewhile(label.__ne__, order)), [*members.values()]
    count = max((n for n, name in enumerate(members, 1) if name in earlier), default=0)
    # Both texts have the object's own white space.
    lead = text[parent.start + 1 : nodes[0].label[0]] if nodes else ""
    if count:
        lead = text[nodes[0].end : nodes[1].label[0]] if nodes[1:] else f",{lead or ' '}"
    later = [name for name in [*members][count:] if name != label]
    closing = text[nodes[-1].end : parent.end] if nodes else "}"
    skipping = f"{lead}{dumps(later[0])}:" if later else closing
    at = nodes[count - 1].end if count else parent.start + 1
    return at, (f"{lead}{dumps(label)}:", skipping)


def estimate(
    method: Method, whole: Group, schema: Schema, options: Scoring, own: Sequence[Reasoning] = ()
) -> Job[Estimate]:
    """Of the object that the paths agree on most, or of the one in `own`, which is not a path."""
    splitter = Splitter(whole, schema)
    objects = [path for path in own if path.tree] if own else splitter.best()
    if not objects:
        listed = _listed(whole, splitter, None, "", None)
        if own:
            error = f"The reply cannot be checked. {own[0].error}"
            return Estimate(status="no_answer", error=error, paths=listed)
        return no_answer(listed)
    split = [*map(splitter.parts, objects)]
    parts = [part for some in split for _, part in some.values()]
    results = iter((yield from method.estimates(parts, options)))
    found = [{name: next(results) for name in some} for some in split]
    # Of objects that tie, the one that the model finds likeliest wins.
    best = min(range(len(objects)), key=lambda n: math.fsum(e.nll or 0 for e in found[n].values()))
    fields = {name: _field(leaf, found[best][name]) for name, (leaf, _) in split[best].items()}
    weakest = max(fields, key=lambda n: (fields[n].nll or 0, -(fields[n].vote_share or 0), n))
    tree = objects[best].tree
    assert tree
    root = splitter.root(tree)
    return Estimate(
        answer=(answer := dumps(root.value)),
        spelling=_text(objects[best])[root.start : root.end],
        tied=len(objects) > 1,
        seen_by_probe=found[best][weakest].seen_by_probe,
        parsed=schema.instance(root.value),
        fields=fields,
        paths=_listed(whole, splitter, tree, answer, found[best][weakest]),
        **{name: getattr(fields[weakest], name) for name in _NUMBERS},
    )


def _field(leaf: Leaf, found: Estimate) -> Field:
    numbers: dict[str, Any] = {name: getattr(found, name) for name in _NUMBERS}
    value = leaf.own.value if leaf.own else None
    return Field(value=value, missing=not leaf.own, candidates=found.candidates, **numbers)


def _listed(
    whole: Group, splitter: Splitter, tree: Node | None, answer: str, weakest: Estimate | None
) -> tuple[Path, ...]:
    def answer_of(own: Node) -> str:
        return answer if tree and own.key == tree.key else dumps(splitter.root(own).value)

    scored = weakest.paths if weakest else [Path()] * len(whole.paths)
    return tuple(
        replace(
            numbers,
            text=_text(path),
            answer=answer_of(path.tree) if path.tree else None,
            status="ok" if path.tree else "no_answer",
            finish_reason="length" if path.is_cut_off else "stop",
            error=None if path.tree else path.error,
        )
        for path, numbers in zip(whole.paths, scored, strict=True)
    )
