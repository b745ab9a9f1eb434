"""Follows another server's reply as it is passed on to the client."""

from typing import Any

from pyuqfast.errors import SamplerError
from pyuqfast.records import completions
from pyuqfast.records.completions import Completion
from pyuqfast.serving.choices import Json, Send


def _has_content(choice: Json) -> bool:
    return bool(choice.get("logprobs") or any((choice.get("delta") or {}).values()))


class Heard:
    """Passes a server's chunks on. Those that end the reply are `held` back for the estimate."""

    def __init__(self, send: Send, model: object) -> None:
        self.held: list[Json] = []
        self._send = send
        self._model = model
        self._message: Json = dict.fromkeys(["content", "reasoning_content", "reasoning"], "")
        self._calls: dict[int, dict[str, str]] = {}
        self._first: Json | None = None

    def hear(self, chunk: Any) -> None:
        """Take in a chunk of the reply, or raise ValueError if it is not in OpenAI's format."""
        try:
            if chunk.get("error"):
                raise ValueError(chunk["error"])
            self._hear(chunk | {"model": self._model})
        except (AttributeError, LookupError, TypeError):
            raise ValueError("it is not in OpenAI's format") from None

    def _hear(self, chunk: Json) -> None:
        for choice in (choice for choice in chunk["choices"] if not choice.get("index")):
            if "message" in choice:
                self._first = choice
            else:
                self._add(choice.get("delta") or {}, choice.get("finish_reason"))
        is_whole = any("message" in choice for choice in chunk["choices"])
        is_end = any(choice.get("finish_reason") for choice in chunk["choices"])
        if is_whole or (self.held and not chunk["choices"]):
            self.held.append(chunk)
        elif is_end:  # its text need not wait for the check
            if any(map(_has_content, chunk["choices"])):
                texts = [choice | {"finish_reason": None} for choice in chunk["choices"]]
                self._send({n: x for n, x in chunk.items() if n != "usage"} | {"choices": texts})
            ends = [choice | {"delta": {}, "logprobs": None} for choice in chunk["choices"]]
            self.held.append(chunk | {"choices": ends})
        else:
            self._send(chunk)

    def _add(self, delta: Json, reason: str | None) -> None:
        for name in self._message:
            self._message[name] += delta.get(name) or ""
        for call in delta.get("tool_calls") or ():
            function = self._calls.setdefault(call.get("index", 0), {"name": "", "arguments": ""})
            for name in function:
                function[name] += (call.get("function") or {}).get(name) or ""
        if reason:
            calls = [{"function": function} for function in self._calls.values()]
            self._first = {
                "message": self._message | {"tool_calls": calls},
                "finish_reason": reason,
            }

    @property
    def is_finished(self) -> bool:
        return self._first is not None

    def first_reply(self) -> Completion:
        if self._first is None:
            raise SamplerError("The server's reply broke off.")
        return completions.parse([self._first | {"logprobs": None}])[0][0]
