"""Whether an estimate's answer, each of its fields, or each of its sentences is right."""

import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.answer import equality
from pyuqfast.kinds.answer.extract import Extractor, Found
from pyuqfast.kinds.answer.statement import as_statement
from pyuqfast.kinds.fields.leaves import leaves
from pyuqfast.parsing.json_tree import Node, tree_of
from pyuqfast.parsing.qualifiers import agrees
from pyuqfast.parsing.reading import MAX_LENGTH, Reading, without_article


def read_gold(gold: object, extractor: Extractor) -> Reading | Found | None:
    """A reference: a value, or a worked solution that ends in its answer."""
    gold = str(gold) if isinstance(gold, bool) else gold
    if isinstance(gold, str):
        is_solution = "\n" in gold.strip() or len(gold) > MAX_LENGTH
        # A solution has the usual cues, whatever cue the model is given.
        found = extractor.with_built_in_cues().find(gold, ended=is_solution)
        if found or is_solution:
            numbers = extractor.numbers(gold) if extractor.answer_type == "number" else []
            return found or next(reversed(numbers), None)
    reading = extractor.reader.read(as_statement(gold), alone=True)
    return reading if reading and reading.answer else None


class Gold:
    """One accepted answer or a list of them. Raises ValueError if one is not of the right type."""

    def __init__(self, gold: object, extractor: Extractor) -> None:
        self._extractor, self._accepted = extractor, []
        for one in gold if isinstance(gold, list) else [gold]:
            if (reading := read_gold(one, extractor)) is None:
                kind = f"of the type {extractor.answer_type!r}"
                raise InputError(
                    f"The gold answer is not {'a label' if extractor.labels else kind}."
                )
            self._accepted.append(reading)

    def accepts(self, estimate: Estimate) -> bool:
        answer = estimate.answer
        return answer is not None and any(
            self._matches(g, answer, estimate) for g in self._accepted
        )

    def _matches(self, gold: Reading | Found, answer: str, estimate: Estimate) -> bool:
        assert gold.answer
        if gold.kind == "number" and (given := self._as_given(estimate)):
            value, own, wanted = given.answer, given.qualifier, gold.qualifier
            if given.kind == "number":
                if not (own.is_strict or wanted.is_strict):  # "Dave has 2" is graded by its 2
                    own, wanted = own._replace(before=""), wanted._replace(before="")
                return value == gold.answer and (agrees(own, wanted) or agrees(wanted, own))
        if gold.kind == "text":
            return _loosely(gold.answer) == _loosely(answer)
        if self._extractor.answer_type == "math":
            return equality.matches(gold.answer, answer)
        return gold.answer == answer

    def _as_given(self, estimate: Estimate) -> Reading | Found | None:
        """The answer as the checked reply or a path wrote it, with its words if it had some."""
        assert estimate.answer
        texts = [path.text for path in estimate.paths if path.answer == estimate.answer]
        texts = [estimate.reply] if estimate.reply else texts
        found = [one for text in texts if (one := self._extractor.find(text, ended=True))]
        worded = [one for one in found if one.qualifier.words and one.answer in estimate.answer]
        return worded[0] if worded else self._extractor.reader.read(estimate.answer)


def _loosely(text: str) -> str:
    """Without a leading article, accents on Latin letters, or hyphens between words."""
    text = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFKD", text))
    text = re.sub(r"(?<=[a-z])[-–](?=[a-z])", " ", text)
    return without_article(text.replace("’", "'"))


def gold_tree(gold: Any) -> Node:
    try:
        return tree_of(gold.model_dump(mode="json") if hasattr(gold, "model_dump") else gold)
    except (RecursionError, TypeError, ValueError):
        raise InputError("The gold object is not JSON, or is nested too deeply.", "gold") from None


def gold_fields(
    own: Node, gold: Any, typed: Callable[[Node], Node] = lambda x: x
) -> dict[str, str]:
    """The right value of each field of `own`, as JSON text."""
    return {leaf.name: leaf.keys[1] for leaf in leaves(own, [typed(gold_tree(gold))])}


def grade_fields(
    estimate: Estimate, gold: Any, typed: Callable[[Node], Node] = lambda x: x
) -> dict[str, bool]:
    """Values must be equal once `typed`. A field of `gold` that the estimate lacks is wrong."""
    right = typed(gold_tree(gold))
    if estimate.answer is None:
        return {leaf.name: False for leaf in leaves(right)}
    own = typed(tree_of(json.loads(estimate.answer)))
    grades = dict.fromkeys(estimate.fields, True)  # for a field that both rightly lack
    grades |= {x.name: x.keys[0] == x.keys[1] for x in leaves(own, [right])}
    for leaf in leaves(right, [own]):
        # An item that a list lacks has no field. Its place may be another item's in `own`.
        if (
            leaf.own
            and "[" in leaf.name
            and not leaf.is_length
            and not any([*leaf.others, *leaf.parents])
        ):
            grades[f"{leaf.name} (left out)"] = False
    return grades


def checked_spans(spans: Any, reply: str) -> list[list[int]]:
    """Each is a pair of places in the reply, or an object with `start` and `end`."""
    pairs = []
    for span in spans if isinstance(spans, (list, tuple)) else [None]:
        pair: Any = [span.get("start"), span.get("end")] if isinstance(span, dict) else span
        if isinstance(pair, (list, tuple)):  # a table may hold 18 as 18.0
            pair = [int(x) if isinstance(x, float) and x.is_integer() else x for x in pair]
        is_pair = isinstance(pair, (list, tuple)) and [*map(type, pair)] == [int, int]
        if not (is_pair and 0 <= pair[0] <= pair[1] <= len(reply)):
            raise InputError(
                "`unsupported` must be a list of [start, end], within the reply's "
                f"{len(reply):,} characters.",
                "unsupported",
            )
        pairs.append([*pair])
    return pairs


def grade_sentences(estimate: Estimate, unsupported: Any) -> list[bool]:
    """A sentence is right unless it overlaps one of the spans."""
    spans = checked_spans(unsupported, estimate.reply or "") if estimate.sentences else []
    return [
        not any(start < sentence.end and sentence.start < end for start, end in spans)
        for sentence in estimate.sentences
    ]
