"""What the model wrote, as the choices of a chat completion: whole, or piece by piece."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

from pyuqfast.engine.requests import Job, TokenStatsRequest
from pyuqfast.kinds.fields import calls_schema
from pyuqfast.method.path_reader import PathReader
from pyuqfast.method.paths import Written
from pyuqfast.method.reply_tokens import ReplyTokens
from pyuqfast.parsing.json_tree import Node, dumps, values_in
from pyuqfast.prompts.vocabulary import BROKEN
from pyuqfast.serving.chat import Chat

Json = dict[str, Any]
Send = Callable[[Json], object]
TEXTS = "reasoning_content", "content"
_NO_VALUE = -9999.0  # as OpenAI writes -inf


def choices(reader: PathReader, replies: Sequence[Written], chat: Chat) -> Job[list[Json]]:
    logprobs: Sequence[Any] = [None] * len(replies)
    if chat.logprobs:
        logprobs = yield from _logprobs(reader, replies, chat.top_logprobs)
    found = []
    for index, (reply, own) in enumerate(zip(replies, logprobs, strict=True)):
        message = _message(reader, reply.text, chat.parallel_tool_calls)
        reason = "tool_calls" if "tool_calls" in message else "stop"
        if reply.is_cut_off:
            reason = "length"
        found.append({"index": index, "message": message, "logprobs": own, "finish_reason": reason})
    return found


def _texts(reader: PathReader, text: str) -> dict[str, str]:
    """Split a reply into its content and the thought with which it begins, if any."""
    thoughts = reader.thoughts
    marks, end = thoughts.leading(text)
    if marks is None:
        return {"content": text}
    closing = marks.closing_in(text)
    thought = text[: closing.start()] if closing else text
    reply = "" if end is None else text[end:].lstrip()
    return {"reasoning_content": thoughts.split(thought + marks.closing)[0], "content": reply}


def _message(reader: PathReader, text: str, may_be_several: bool) -> Json:
    message: Json = {"role": "assistant", **_texts(reader, text), "refusal": None}
    content = message["content"]
    schema = calls_schema(reader)
    if schema and (calls := schema.calls_in(content)):
        before = schema.call_format.before(content, calls[0])
        own = [_call(content, call) for call in calls[: None if may_be_several else 1]]
        message |= {"content": before or None, "tool_calls": own}
    return message


def _call(text: str, call: Node) -> Json:
    assert isinstance(call.members, dict)
    name = call.members["name"].value
    arguments = call.members["arguments"]
    written = text[arguments.start : arguments.end]
    if isinstance(arguments.value, str):  # they cannot be read
        written = arguments.value
    elif not any(node.value == arguments.value for node in values_in(written)) or written[0] != "{":
        written = dumps(arguments.value)
    function = {"name": name, "arguments": written}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _logprobs(reader: PathReader, replies: Sequence[Written], top: int) -> Job[list[Json]]:
    """List the model's own log-probabilities, at temperature 1."""
    vocabulary = reader.vocabulary
    stems = []
    texts = []
    for reply in replies:
        whole = ReplyTokens(reader, reply.text, reply.tokens)
        stems.append(whole.tokens[: whole.first])
        texts.append(whole.tokens[whole.span(0, len(reply.text))] if reply.text else [])
    rows: Any = [()] * len(texts)
    if any(texts):
        rows = yield TokenStatsRequest(reader.prefix, stems, texts, top)

    def entry(token: int, logprob: float) -> Json:
        piece = vocabulary.pieces[token] if token < len(vocabulary.pieces) else ""
        data = (
            vocabulary.for_grammars().decode_bytes([token]) if BROKEN in piece else piece.encode()
        )
        return {"token": piece, "logprob": max(logprob, _NO_VALUE), "bytes": [*data]}

    return [
        {
            "content": [
                entry(token, one.logprob) | {"top_logprobs": [entry(*pair) for pair in one.top]}
                for token, one in zip(text, row, strict=True)
            ]
        }
        for text, row in zip(texts, rows, strict=True)
    ]


class Deltas:
    """Sends each choice's text as it grows, but none that could yet turn out not to be content."""

    def __init__(self, reader: PathReader, stop: Sequence[str], send: Send) -> None:
        self._reader = reader
        self._stop = stop
        self._send = send
        self._sent: dict[int, dict[str, str]] = {}
        self._finished: set[int] = set()

    def hear(self, index: int, text: str) -> None:
        reader = self._reader
        text = text.rstrip(BROKEN)
        thoughts = reader.thoughts
        marks, end = thoughts.leading(text)
        if marks is None and thoughts.may_open(text):
            return
        text = _before(text, [*self._stop, *(marks[1:] if marks and end is None else ())])
        texts = _texts(reader, text)
        if schema := calls_schema(reader):
            openings = "{", "[", "```", "<|", schema.call_format.opening.strip() or "{"
            texts["content"] = _before(texts["content"], openings).rstrip()
        self._add(index, texts, {})

    def finish(self, choice: Json) -> None:
        """Send the rest of a choice, once, but for its `finish_reason`."""
        if choice["index"] in self._finished:
            return
        self._finished.add(choice["index"])
        message = choice["message"]
        calls = [call | {"index": i} for i, call in enumerate(message.get("tool_calls", ()))]
        texts = {name: message.get(name) or "" for name in TEXTS}
        self._add(
            choice["index"], texts, {"tool_calls": calls} if calls else {}, choice["logprobs"]
        )

    def _add(self, index: int, texts: dict[str, str], more: Json, logprobs: Any = None) -> None:
        delta = more | ({} if index in self._sent else {"role": "assistant", "content": ""})
        sent = self._sent.setdefault(index, dict.fromkeys(TEXTS, ""))
        for name, text in texts.items():
            if len(text) > len(sent[name]):
                delta[name] = text[len(sent[name]) :]
                sent[name] = text
        if delta or logprobs:
            self._send(
                {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}
            )


def _before(text: str, marks: Sequence[str]) -> str:
    """Cut a text at the first of the marks, or at the start of one at its end."""
    places = [text.find(mark) for mark in marks if mark in text]
    starts = (mark[:n] for mark in marks for n in range(1, min(len(mark), len(text) + 1)))
    places += [len(text) - len(start) for start in starts if text.endswith(start)]
    return text[: min(places, default=None)]
