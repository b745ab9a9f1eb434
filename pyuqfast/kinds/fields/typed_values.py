"""What a schema and the user's own type say about a JSON value: which spellings are one value."""

import datetime
import decimal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import AnyUrl, BaseModel, RootModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError, to_jsonable_python

from pyuqfast.parsing.json_tree import Node, decimal_key, tree_of

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,6})?)?"
_OFFSET = "(Z|[+-][01][0-9]:[0-5][0-9])"
_Schema = dict[str, Any]


def alternatives(schemas: Sequence[Any], root: _Schema) -> list[_Schema]:
    """Return the schemas with all that they refer to or combine."""
    found: dict[int, _Schema] = {}
    due = list(schemas)
    while due:
        one = due.pop(0)
        if isinstance(one, dict) and id(one) not in found:
            found[id(one)] = one
            due += [x for name in ("allOf", "anyOf", "oneOf") for x in one.get(name, ())]
            if str(one.get("$ref")).startswith("#"):
                target: Any = root
                for step in one["$ref"].split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                due.append(target)
    return [*found.values()]


def _fitting(node: Node, schemas: list[_Schema]) -> Iterator[_Schema]:
    """Yield the schemas whose constants the object has, such as a tool's name."""
    for one in schemas:
        constants = {
            name: x["const"]
            for name, x in one.get("properties", {}).items()
            if isinstance(x, dict) and "const" in x
        }
        if all(node.value.get(name, x) == x for name, x in constants.items()):
            yield one


def under_schema(node: Node, schemas: Sequence[Any], root: _Schema) -> Node:
    """Mark the lists that are sets, and the values that are one of an enum's."""
    own = alternatives(schemas, root)
    if isinstance(node.members, dict):
        fields = [one.get("properties", {}) for one in _fitting(node, own)]
        named = {
            name: under_schema(x, [some.get(name) for some in fields], root)
            for name, x in node.members.items()
        }
        return replace(node, members=named)
    if isinstance(node.members, list):
        items = [under_schema(x, [one.get("items") for one in own], root) for x in node.members]
        return replace(node, members=items, is_set=any(one.get("uniqueItems") for one in own))
    options = tuple(tree_of(x).key for one in own for x in one.get("enum", ()))
    return replace(node, options=options) if options else node


def as_parsed(node: Node, parsed: Any) -> Node:
    """Give the node its keys and defaults from `parsed`, which pydantic made of its value."""
    parsed = parsed.root if isinstance(parsed, RootModel) else parsed
    if isinstance(node.members, dict):
        values = parsed if isinstance(parsed, dict) else {}
        defaults = {}
        fields = type(parsed).model_fields if isinstance(parsed, BaseModel) else {}
        for name, field in fields.items():
            label = field.validation_alias if isinstance(field.validation_alias, str) else name
            value = getattr(parsed, name)
            values[label] = value
            is_fixed = field.default_factory in (None, list, dict, set)  # A clock is not.
            if label not in node.members and is_fixed and (key := _key(value)):
                defaults[label] = key
        named = {n: as_parsed(x, values[n]) if n in values else x for n, x in node.members.items()}
        return replace(node, members=named, defaults=defaults)
    if isinstance(node.members, list):
        is_aligned = isinstance(parsed, (list, tuple)) and len(parsed) == len(node.members)
        if not is_aligned:
            return node
        return replace(node, members=list(map(as_parsed, node.members, parsed)))
    return replace(node, meaning=node.meaning or _key(parsed))


def _key(value: Any) -> str | None:
    """Return the value's key, or None if its JSON may hide a difference, as a secret's does."""
    if isinstance(value, decimal.Decimal):
        return decimal_key(value) if value.is_finite() else None
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC)
    value = str(value) if isinstance(value, AnyUrl) else value
    is_compound = isinstance(value, (BaseModel, list, tuple, dict, set, frozenset)) and value
    if is_compound or hasattr(value, "get_secret_value"):
        return None
    try:
        return tree_of(to_jsonable_python(value)).key
    except (PydanticSerializationError, ValueError):
        return None


class WithPythonsTimes(GenerateJsonSchema):
    """JSON Schema's times must have an offset from UTC. Python's have one if the type says so."""

    def datetime_schema(self, schema: Any) -> _Schema:
        return _timed(f"{_DATE}T", schema)

    def time_schema(self, schema: Any) -> _Schema:
        return _timed("", schema)


def _timed(lead: str, schema: Mapping[str, Any]) -> _Schema:
    offset = {None: f"{_OFFSET}?", "naive": ""}.get(schema.get("tz_constraint"), _OFFSET)
    return {"type": "string", "pattern": f"^{lead}{_TIME}{offset}$"}
