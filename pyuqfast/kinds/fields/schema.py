"""The form of a typed reply: a JSON Schema, a pydantic model, or a call of some tools."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError

from pyuqfast.errors import InputError, InputTypeError
from pyuqfast.kinds.fields.calls import CallFormat, calls_among
from pyuqfast.kinds.fields.typed_values import (
    WithPythonsTimes,
    alternatives,
    as_parsed,
    under_schema,
)
from pyuqfast.parsing import json_tree
from pyuqfast.parsing.citations import is_footnote
from pyuqfast.parsing.json_schema import BOUNDS, BY_NAME, COMBINED, INNER, subschemas
from pyuqfast.parsing.json_tree import MAX_DEPTH, Node

MAX_CHARACTERS = 100_000
MAX_FIELDS = 1024
# Most models write JSON so. With no choice of white space, the grammar forces every field's name.
_GRAMMAR = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# What the grammar cannot enforce is checked on the finished path.
_GRAMMAR |= {"lenient": True, "coerce_one_of": True}
_LARGEST_BOUND = 2**53
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
_NO_PARAMETERS = {"type": "object", "properties": {}}
_loaded = functools.lru_cache(256)(json.loads)


@dataclass(frozen=True)
class Schema:
    text: str  # the JSON Schema
    model: type[BaseModel] | None = None
    tools: str | None = None  # their definitions as JSON, if the reply is a call
    is_optional: bool = False  # whether the model may reply with text instead
    otherwise: "Schema | None" = None  # the form of that text, if it has one
    call_format: CallFormat = CallFormat()  # noqa: RUF009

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
        text = _checked_text(given)
        _validator(text)  # This refuses a schema that is not valid.
        return cls(text)

    @classmethod
    def of_tools(cls, tools: Sequence[Any], choice: str | None, *, is_optional: bool) -> "Schema":
        """Make the schema of a call of `tools`, in OpenAI's format, or of only the `choice`."""
        text = _checked_text(list(tools))
        calls = []
        parameters = {}
        for i, tool in enumerate(json.loads(text)):
            function = tool.get("function") if isinstance(tool, dict) else None
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise InputError(f"Tool {i} is not a function with a name.", "tools")
            if choice in (None, function["name"]):
                place = f"#/$defs/tool{i}"
                own = function.get("parameters") or _NO_PARAMETERS
                if isinstance(own, dict) and own.get("properties") == {}:
                    own = {"additionalProperties": False} | own
                for inner in subschemas(own):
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
        """Return the last valid value in ``text[first:]``, or else the reason that there is none.

        For tools, the value is the list of the calls, which must all be valid.
        """
        if self.tools is not None:
            calls = self.calls_in(text, first)
            fault = next(filter(None, map(self._fault, calls)), None)
            if fault or not calls:
                return None, fault or "It holds no call."
            return json_tree.list_of([*map(self.typed, calls)]), None
        found = [*json_tree.values_in(text, first)][::-1]
        found.sort(key=lambda node: _is_a_citation(node, text))
        # A log may hold the object as the arguments of a call.
        found += [inner for call in calls_among(found, text) for inner in _arguments(call)]
        if node := next((node for node in found if not self._fault(node)), None):
            return self.typed(node), None
        return None, self._fault(found[0]) if found else "It holds no JSON."

    @property
    def only_tool(self) -> str:
        """The name of the one tool that may be called, or an empty string if there are several."""
        names = [call["properties"]["name"]["const"] for call in _loaded(self.text)["anyOf"]]
        return names[0] if len(names) == 1 else ""

    def calls_in(self, text: str, first: int = 0) -> list[Node]:
        """Find the calls, valid or not. If nothing marks them as calls, one must be valid."""
        calls = self.call_format.calls(text, first, self._is_text)
        is_marked = self.call_format.mark_in(text, first)
        return calls if is_marked or not all(map(self._fault, calls)) else []

    def _is_text(self, tool: str, parameter: str, written: str) -> bool:
        """Whether an argument that stands between tags, with no quotes, is a string."""
        root = _loaded(self.text)
        calls = [call["properties"] for call in root.get("anyOf", ())]
        own = [call["arguments"] for call in calls if call["name"]["const"] == tool]
        declared = [one.get("properties", {}).get(parameter) for one in alternatives(own, root)]
        allowed = alternatives(declared, root)
        if any(written in one.get("enum", [one.get("const")]) for one in allowed):
            return True
        if written.strip() in ("null", "None") and any(map(_allows_null, allowed)):
            return False
        unlisted = [one for one in allowed if not one.keys() & {"enum", "const"}]
        return any(
            "string" in one.get("type", "") and _fits_its_pattern(written, one) for one in unlisted
        )

    def typed(self, node: Node) -> Node:
        """Give the node the key of every value that means the same to the user's type."""
        if '"enum"' in self.text or '"uniqueItems"' in self.text:
            root = _loaded(self.text)
            node = under_schema(node, [root], root)
        try:
            return as_parsed(node, self.instance(node.value)) if self.model else node
        except ValidationError:  # A gold object need not be valid.
            return node

    def _fault(self, node: Node) -> str | None:
        fault = next(_validator(self.text).iter_errors(node.value), None)
        if fault is not None:
            return _not_valid(fault.instance_path, fault.message)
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
        """Drop the null fields that a table adds to an object because another row has them."""
        declared = {
            name for one in subschemas(json.loads(self.text)) for name in one.get("properties", ())
        }

        def pruned(value: Any) -> Any:
            if isinstance(value, dict):
                return {n: pruned(x) for n, x in value.items() if x is not None or n in declared}
            return [*map(pruned, value)] if isinstance(value, list) else value

        return pruned(gold) if declared else gold

    def enforced(self) -> dict[str, Any]:
        """Return the schema that sampling follows, in which an object gets no unnamed field."""
        whole = json.loads(_to_write(self.model) or self.text)
        schemas = list(subschemas(whole))
        if any(map(_declares_fields_in_several_places, schemas)):  # Each place knows only some.
            return whole
        for one in schemas:
            fields = one.get("properties", {})
            if fields and set(one.get("required", ())) <= fields.keys():
                one.setdefault("additionalProperties", False)
        return whole

    def for_an_api(self) -> dict[str, Any]:
        """Return the fields of a request to OpenAI's API that ask for such a reply."""
        if self.tools is None:
            own = {"name": "reply", "schema": self.enforced()}
            return {"response_format": {"type": "json_schema", "json_schema": own}}
        choice: Any = "required"
        if self.is_optional:
            choice = "auto"
        elif self.only_tool:
            choice = {"type": "function", "function": {"name": self.only_tool}}
        of_text = self.otherwise.for_an_api() if self.otherwise else {}
        return of_text | {"tools": json.loads(self.tools), "tool_choice": choice}

    def for_a_grammar(self) -> dict[str, Any]:
        """Leave out of `enforced` what llguidance refuses. The finished path is checked for it."""
        whole = self.enforced()
        for one in subschemas(whole):
            if not str(one.get("$ref", "#")).startswith("#"):
                return self.enforced()
            one.pop("$id", None)
            if _LOOKS_AROUND.search(str(one.get("pattern", ""))):
                del one["pattern"]
            for name in BOUNDS:
                if abs(one.get(name, 0)) >= _LARGEST_BOUND:
                    del one[name]
        return whole

    def grammar(self) -> str:
        """Build llguidance's grammar, or raise InputError for a keyword that it cannot enforce."""
        return _grammar(self)


def _declares_fields_in_several_places(schema: dict[str, Any]) -> bool:
    has_other_parts = not schema.keys().isdisjoint((*COMBINED, "$ref"))
    return len(schema.get("allOf", ())) > 1 or ("properties" in schema and has_other_parts)


def _allows_null(schema: dict[str, Any]) -> bool:
    return "null" in schema.get("type", "") or None in schema.get("enum", ())


def _fits_its_pattern(text: str, schema: dict[str, Any]) -> bool:
    if "pattern" not in schema:
        return True
    return _validator(json.dumps({"type": "string", "pattern": schema["pattern"]})).is_valid(text)


def _not_valid(place: Sequence[Any], cause: str) -> str:
    return f"It is not valid at {'.'.join(map(str, place)) or 'its top'}: {cause:.200}."


# For logs, which do not list their tools.
ANY_CALL = Schema('{"properties": {"arguments": {"type": "object"}}}', tools="[]", is_optional=True)


def _is_a_citation(node: Node, text: str) -> bool:
    """Whether a list is a footnote after a word, as in "taken from the table [1]"."""
    before = text[max(node.start - 2, 0) : node.start].rstrip(" ")
    return bool(before.rstrip(".")[-1:].isalpha() and is_footnote(text, node.start, node.end))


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


@functools.lru_cache(256)
def _to_write(model: type[BaseModel] | None) -> str | None:
    return json.dumps(model.model_json_schema(schema_generator=WithPythonsTimes)) if model else None


def _checked_text(schema: Any) -> str:
    """Write a schema as JSON. A huge or circular one is refused first, a level at a time."""
    level = [schema]
    count = 0
    for _ in range(2 * MAX_DEPTH + 1):  # An object takes two levels of its schema.
        next_level = []
        for container in level:
            if isinstance(container, (str, bool)):
                continue
            values = container.values() if isinstance(container, Mapping) else container
            count += len(values)
            if count > MAX_CHARACTERS:
                raise InputError(f"The schema is over {MAX_CHARACTERS:,} characters.", "schema")
            next_level += [value for value in values if isinstance(value, (Mapping, list, tuple))]
        level = next_level
    if level:
        raise InputError(f"The schema is nested more than {MAX_DEPTH} objects deep.", "schema")
    try:
        text = json_tree.dumps(schema).encode().decode()
    except (TypeError, ValueError) as error:
        raise InputTypeError(f"The schema is not JSON: {error}.", "schema") from None
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The schema is over {MAX_CHARACTERS:,} characters.", "schema")
    return text


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError("a $ref must point inside the schema")


@functools.lru_cache(256)
def _validator(text: str) -> Any:
    import jsonschema_rs

    if not isinstance(schema := json.loads(text), dict):
        raise InputTypeError("A schema must be a JSON object.", "schema")
    if schema and not schema.keys() & {"type", "$ref", "enum", "const", *BY_NAME, *INNER}:
        cause = "The schema has no `type` or `properties`: give a JSON Schema, and not an example."
        raise InputError(cause, "schema")
    sizes = (len(x) for one in subschemas(schema) if isinstance(x := one.get("properties"), dict))
    if max(sizes, default=0) > MAX_FIELDS:
        raise InputError(f"The schema has an object of over {MAX_FIELDS:,} fields.", "schema")
    # These take linear time, whatever the text. Only a look-around needs the slower kind.
    patterns: Any = jsonschema_rs.RegexOptions()
    if any(_LOOKS_AROUND.search(str(one.get("pattern", ""))) for one in subschemas(schema)):
        patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)
    try:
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

    own = json.dumps(schema.for_a_grammar() | {"x-guidance": _GRAMMAR})
    # Where a call ends its line, the quote, the braces and the line's end may be one token.
    # If that were ruled out, the model could not close its last string.
    ending = r" /\n/?" if schema.call_format.opening.endswith("\n") else ""
    grammar = LLMatcher.grammar_from_lark(f"start: value{ending}\nvalue: %json {own}")
    if fault := LLMatcher.validate_grammar(grammar):
        fault = " ".join(fault.partition(". Enable")[0].split()).replace("regex", "`pattern`")
        raise InputError(f"The schema cannot be enforced: {fault:.300}.", "schema")
    return grammar
