"""Says of each field whether it is right."""

import json
from collections.abc import Callable
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.fields.leaves import Leaf, leaves
from pyuqfast.parsing.json_tree import Node, tree_of

LEFT_OUT = " (left out)"
Typed = Callable[[Node], Node]  # gives values that mean the same to a schema the same key


def gold_tree(gold: Any) -> Node:
    try:
        return tree_of(gold.model_dump(mode="json") if hasattr(gold, "model_dump") else gold)
    except (RecursionError, TypeError, ValueError):
        raise InputError("The gold object is not JSON, or is nested too deeply.", "gold") from None


def gold_fields(own: Node, gold: Any, typed: Typed = lambda node: node) -> dict[str, str]:
    """Return the right value of each field of `own`, as JSON text."""
    return {leaf.name: leaf.keys[1] for leaf in leaves(own, [typed(gold_tree(gold))])}


def grade_fields(
    estimate: Estimate, gold: Any, typed: Typed = lambda node: node
) -> dict[str, bool]:
    """Values must be equal once `typed`. A field of `gold` that the estimate lacks is wrong."""
    right = typed(gold_tree(gold))
    if estimate.answer is None:
        return {leaf.name: False for leaf in leaves(right)}

    own = typed(tree_of(json.loads(estimate.answer)))
    grades = dict.fromkeys(estimate.fields, True)  # for a field that both rightly lack
    grades |= {leaf.name: leaf.keys[0] == leaf.keys[1] for leaf in leaves(own, [right])}
    # The place of an item that a list lacks may be another item's, so it gets a name of its own.
    for leaf in filter(_is_in_a_missing_item, leaves(right, [own])):
        grades[leaf.name + LEFT_OUT] = False
    return grades


def _is_in_a_missing_item(leaf: Leaf) -> bool:
    is_in_an_item = leaf.own is not None and "[" in leaf.name and not leaf.is_length
    return is_in_an_item and not any([*leaf.others, *leaf.parents])
