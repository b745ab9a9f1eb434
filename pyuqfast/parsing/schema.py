"""The form of a typed reply: a JSON Schema, a pydantic model, or a call of some tools."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError

from pyuqfast.errors import InputError, InputTypeError
from pyuqfast.parsing import json_tree
from pyuqfast.parsing.json_tree import MAX_DEPTH, Node

MAX_CHARACTERS = 100_000
MAX_FIELDS = 1024
# Most models write JSON so. With no choice of white space, the grammar forces every field's name.
_GRAMMAR = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_GRAMMAR |= {"lenient": False, "coerce_one_of": False}
# The keywords that hold schemas: by name, and alone or in a list.
_BY_NAME = "properties", "patternProperties", "$defs", "definitions", "dependentSchemas"
_COMBINED = "allOf", "anyOf", "oneOf"
_INNER: tuple[str, ...] = (
    *_COMBINED,
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "not",
)
_INNER += ("if", "then", "else", "contains", "propertyNames", "unevaluatedProperties")


@dataclass(frozen=True)
class Schema:
    text: str  # the JSON Schema
    model: type[BaseModel] | None = None
    tools: str | None = None  # their definitions as JSON, if the reply is a call
    is_optional: bool = False  # whether the model may reply with text instead

    @classmethod
    def of(cls, given: Any) -> "Schema":
        if isinstance(given, Schema):
            return given
        if isinstance(given, type) and issubclass(given, BaseModel):
            return _of_model(given)
        if not isinstance(given, Mapping):
            kind = type(given).__name__
            message = f"schema must be a pydantic model or a JSON Schema as a dict, not {kind}."
            raise InputTypeError(message, "schema")
        # OpenAI's `response_format` holds the schema inside.
        given = given.get("json_schema", given)
        if isinstance(given, Mapping) and "type" not in given and "schema" in given:
            given = given["schema"]
        _validator(text := _checked_text(given))
        return cls(text)

    @classmethod
    def of_tools(cls, tools: Sequence[Any], choice: str | None, *, is_optional: bool) -> "Schema":
        """`tools` are in OpenAI's format. With a `choice`, only that one may be called."""
        calls, parameters = [], {}
        for i, tool in enumerate(json.loads(text := _checked_text(list(tools)))):
            function = tool.get("function") if isinstance(tool, dict) else None
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise InputError(f"Tool {i} is not a function with a name.", "tools")
            if choice in (None, function["name"]):
                place = f"#/$defs/tool{i}"
                own = function.get("parameters") or {"type": "object", "properties": {}}
                for inner in _subschemas(own):
                    if str(inner.get("$ref")).startswith("#"):
                        inner["$ref"] = place + inner["$ref"][1:]
                fields = {"name": {"const": function["name"]}, "arguments": {"$ref": place}}
                calls.append({"type": "object", "properties": fields, "required": [*fields]})
                parameters[f"tool{i}"] = own
        if not calls:
            raise InputError(f"No tool is named {choice!r:.80}.", "tool_choice")
        schema = cls.of({"anyOf": calls, "$defs": parameters})
        return replace(schema, tools=text, is_optional=is_optional)

    def find(self, text: str, first: int = 0) -> tuple[Node | None, str | None]:
        """The last valid value in ``text[first:]``, or why there is none.

        For tools, a list of all the valid calls.
        """
        values = json_tree.values_in(text, first)
        if self.tools is None:
            found = [*values][::-1]  # a log may hold the object as the arguments of a call
            found += [inner for call in calls_among(found) for inner in _arguments(call)]
            node = next((node for node in found if not self._fault(node)), None)
            return node, None if node else self._fault(found[0]) if found else "It holds no JSON."
        calls = [call for call in calls_among(values) if not self._fault(call)]
        return (json_tree.list_of(calls), None) if calls else (None, "It holds no valid call.")

    def _fault(self, node: Node) -> str | None:
        for error in _validator(self.text).iter_errors(node.value):
            return _not_valid(error.instance_path, error.message)
        try:  # a model's own validators are not in its JSON Schema
            self.instance(node.value)
        except ValidationError as error:
            return _not_valid(error.errors()[0]["loc"], error.errors()[0]["msg"])
        return None

    def instance(self, value: Any) -> Any:
        return self.model.model_validate_json(json.dumps(value)) if self.model else value

    def is_valid(self, value: Any) -> bool:
        return _validator(self.text).is_valid(value)

    def without_padding(self, gold: Any) -> Any:
        """In a table, an object also has the fields of every other row, each as null."""
        declared = {
            name for one in _subschemas(json.loads(self.text)) for name in one.get("properties", ())
        }

        def pruned(value: Any) -> Any:
            if isinstance(value, dict):
                return {n: pruned(x) for n, x in value.items() if x is not None or n in declared}
            return [*map(pruned, value)] if isinstance(value, list) else value

        return pruned(gold) if declared else gold

    def enforced(self) -> dict[str, Any]:
        """What sampling is held to. An object gets no field that its schema does not name."""
        schemas = list(_subschemas(whole := json.loads(self.text)))
        # Where an object's fields are declared in several places, each place knows only some.
        if not any(
            len(one.get("allOf", ())) > 1
            or ("properties" in one and not one.keys().isdisjoint((*_COMBINED, "$ref")))
            for one in schemas
        ):
            for one in schemas:
                is_whole = {*one.get("required", ())} <= one.get("properties", {}).keys()
                if one.get("properties") and is_whole:
                    one.setdefault("additionalProperties", False)
        return whole

    def for_an_api(self) -> dict[str, Any]:
        """The fields of a request to OpenAI's API that ask for such a reply."""
        if self.tools is None:
            own = {"name": "reply", "schema": self.enforced()}
            return {"response_format": {"type": "json_schema", "json_schema": own}}
        names = [call["properties"]["name"]["const"] for call in json.loads(self.text)["anyOf"]]
        one = {"type": "function", "function": {"name": names[0]}}
        choice = "auto" if self.is_optional else one if len(names) == 1 else "required"
        return {"tools": json.loads(self.tools), "tool_choice": choice}

    def grammar(self) -> str:
        """For llguidance. Raises InputError, which names a keyword that it cannot enforce."""
        return _grammar(self)


def _not_valid(place: Sequence[Any], cause: str) -> str:
    return f"It is not valid at {'.'.join(map(str, place)) or 'its top'}: {cause:.200}."


ANY_CALL = Schema("{}", tools="[]", is_optional=True)  # for logs, which do not list their tools


def without_nulls(schema: Any) -> Any:
    """In a table, a schema also has the keywords and fields of every other row, each as null."""
    if isinstance(schema, dict):
        may_be_null = "null" in str(schema.get("type") or "null")
        kept = {n: x for n, x in schema.items() if x is not None or (n == "const" and may_be_null)}
        return {n: x if n in ("const", "enum") else without_nulls(x) for n, x in kept.items()}
    is_array = isinstance(schema, list) or getattr(schema, "ndim", 0) > 0
    return [*map(without_nulls, schema)] if is_array else schema


def calls_among(values: Iterable[Node]) -> Iterator[Node]:
    """Each has the fields `name` and `arguments`, which Llama's templates call `parameters`."""
    for value in values:
        for node in value.members if isinstance(value.members, list) else [value]:
            members = node.members if isinstance(node.members, dict) else {}
            name = members.get("name")
            arguments = members.get("arguments") or members.get("parameters")
            if name and arguments and isinstance(name.value, str):
                call = {"name": name.value, "arguments": arguments.value}
                yield replace(node, value=call, members={"name": name, "arguments": arguments})


def _arguments(call: Node) -> list[Node]:
    return [call.members["arguments"]] if isinstance(call.members, dict) else []


@functools.lru_cache(256)
def _of_model(model: type[BaseModel]) -> Schema:
    try:
        return replace(Schema.of(model.model_json_schema()), model=model)
    except PydanticUserError as error:
        raise InputError(
            f"{model.__name__} has no JSON Schema: {error.message}", "schema"
        ) from None


def _checked_text(schema: Any) -> str:
    """A level at a time, so that a huge or circular schema is refused before it is written out."""
    level, count = [schema], 0
    for _ in range(2 * MAX_DEPTH + 1):  # an object takes two levels of its schema
        lists = (x.values() if isinstance(x, Mapping) else x for x in level)
        level = []
        for values in (some for some in lists if not isinstance(some, (str, bool))):
            if (count := count + len(values)) > MAX_CHARACTERS:
                raise InputError(f"The schema is over {MAX_CHARACTERS:,} characters.", "schema")
            level += [x for x in values if isinstance(x, (Mapping, list, tuple))]
    if level:
        raise InputError(f"The schema is nested more than {MAX_DEPTH} objects deep.", "schema")
    try:
        text = json_tree.dumps(schema).encode().decode()
    except (TypeError, ValueError) as error:
        raise InputTypeError(f"The schema is not JSON: {error}.", "schema") from None
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The schema is over {MAX_CHARACTERS:,} characters.", "schema")
    return text


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for one in schema:
            yield from _subschemas(one)
    elif isinstance(schema, dict):
        yield schema
        for keyword, inner in schema.items():
            if keyword in _BY_NAME and isinstance(inner, dict):
                yield from _subschemas([*inner.values()])
            elif keyword in _INNER:
                yield from _subschemas(inner)


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError("a $ref must point inside the schema")


@functools.lru_cache(256)
def _validator(text: str) -> Any:
    import jsonschema_rs

    if not isinstance(schema := json.loads(text), dict):
        raise InputTypeError("A schema must be a JSON object.", "schema")
    if schema and not schema.keys() & {"type", "$ref", "enum", "const", *_BY_NAME, *_INNER}:
        cause = "The schema has no `type` or `properties`: give a JSON Schema, and not an example."
        raise InputError(cause, "schema")
    sizes = (len(x) for one in _subschemas(schema) if isinstance(x := one.get("properties"), dict))
    if max(sizes, default=0) > MAX_FIELDS:
        raise InputError(f"The schema has an object of over {MAX_FIELDS:,} fields.", "schema")
    try:  # these patterns take linear time, whatever the text
        patterns = jsonschema_rs.RegexOptions()
        return jsonschema_rs.validator_for(
            schema, pattern_options=patterns, retriever=_refuse_to_fetch
        )
    except (jsonschema_rs.ReferencingError, ValueError) as error:
        place = "/".join(map(str, getattr(error, "instance_path", ()))) or "$ref"
        cause = getattr(error, "message", str(error))
        raise InputError(f"The schema is not valid at {place}: {cause!s:.300}", "schema") from None


@functools.lru_cache(256)
def _grammar(schema: Schema) -> str:
    from llguidance import LLMatcher

    options: Any = _GRAMMAR
    grammar = LLMatcher.grammar_from_json_schema(schema.enforced(), overrides=options)
    if fault := LLMatcher.validate_grammar(grammar):
        fault = " ".join(fault.partition(". Enable")[0].split()).replace("regex", "`pattern`")
        raise InputError(f"The schema cannot be enforced: {fault:.300}.", "schema")
    return grammar
