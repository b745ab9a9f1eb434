"""A server that takes OpenAI's chat requests, and what it would ignore in them."""

import contextlib
from collections.abc import Callable
from typing import Any

from pyuqfast.engine.remote.connection import Connection
from pyuqfast.errors import InputError, SamplerError
from pyuqfast.parsing.json_schema import BOUNDS, subschemas


class Upstream:
    """`root` is the path that ends in /v1."""

    def __init__(self, connection: Connection, root: str, model: str) -> None:
        self._connection = connection
        self._root = root
        self.model = model
        self._owners: list[str] | None = None

    async def is_owned_by(self, owner: str) -> bool:
        """A server names itself as the owner of its models."""
        if self._owners is None:
            with contextlib.suppress(SamplerError):
                self._owners = await self._connection.request(
                    f"{self._root}/models", None, lambda x: [m["owned_by"] for m in x["data"]], 0
                )
        return owner in (self._owners or ())

    async def with_choice_enforced(self, body: dict[str, Any]) -> dict[str, Any]:
        """llama.cpp ignores a `tool_choice` that names a function, so it gets only that one."""
        choice = body.get("tool_choice")
        if not (isinstance(choice, dict) and await self.is_owned_by("llamacpp")):
            return body
        name = _inside(choice, "function", "name")
        tools = [x for x in body.get("tools") or () if _inside(x, "function", "name") == name]
        if not (name and tools):
            raise InputError("On llama.cpp it must name one of the tools.", "tool_choice")
        return body | {"tools": tools, "tool_choice": "required"}

    async def relay(self, body: dict[str, Any], hear: Callable[[Any], object]) -> None:
        """A relayed reply is passed on unchecked, so what the server cannot enforce is refused."""
        body = await self.with_choice_enforced(body)
        form = body.get("response_format")
        schemas = {"schema": [_inside(form, "json_schema", "schema"), _inside(form, "schema")]}
        if body.get("tool_choice") == "required":
            schemas = {
                "tools": [_inside(x, "function", "parameters") for x in body.get("tools") or ()]
            }
        for field, schema in schemas.items():
            numbers = (x for x in subschemas(schema) if "number" in str(x.get("type")))
            bound = next((name for one in numbers for name in BOUNDS if name in one), None)
            if bound and await self.is_owned_by("llamacpp"):
                raise InputError(
                    f"llama.cpp enforces `{bound}` only on integers: leave it out.", field
                )
        await self._connection.relay(f"{self._root}/chat/completions", body, hear)


def _inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
