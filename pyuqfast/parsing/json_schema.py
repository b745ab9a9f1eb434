"""The keywords of JSON Schema, and a walk over the schemas inside one."""

from collections.abc import Iterator
from typing import Any

BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
# These hold schemas by name.
BY_NAME = "properties", "patternProperties", "$defs", "definitions", "dependentSchemas"
# These hold a schema, or a list of them.
COMBINED = "allOf", "anyOf", "oneOf"
_OF_LISTS = "items", "prefixItems", "additionalItems", "contains"
_OF_OBJECTS = "additionalProperties", "propertyNames", "unevaluatedProperties"
INNER = (*COMBINED, *_OF_LISTS, *_OF_OBJECTS, "not", "if", "then", "else")


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for one in schema:
            yield from subschemas(one)
    elif isinstance(schema, dict):
        yield schema
        for keyword, inner in schema.items():
            if keyword in BY_NAME and isinstance(inner, dict):
                yield from subschemas([*inner.values()])
            elif keyword in INNER:
                yield from subschemas(inner)
