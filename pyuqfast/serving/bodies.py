"""The bodies of requests and replies. Those of records are here for the API's documentation."""

import email.policy
import io
import zlib
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.json_schema import SkipJsonSchema
from xopen import xopen

from pyuqfast import options
from pyuqfast._checks import MAX_PATHS
from pyuqfast.estimate import Estimate
from pyuqfast.options import Options, Sampling
from pyuqfast.records import json_rows
from pyuqfast.records.columns import PROMPT_FIELDS, Columns
from pyuqfast.records.entries import Entry, entry_of
from pyuqfast.records.rows import Row, key

_FORMATS = {"gzip": "gz", "x-gzip": "gz", "zstd": "zst"}  # as xopen names them
_M = TypeVar("_M", bound=BaseModel)
_Answer = str | int | float | bool
_Json = dict[str, Any] | Annotated[list[dict[str, Any]], Field(min_length=1)]


class RefusalError(Exception):
    def __init__(self, status: int, detail: str, field: str | None = None) -> None:
        self.status = status
        self.field = field
        self.headers: dict[str, str] = {}  # these two are another server's, if it refused
        self.passed_on: dict[str, Any] = {}
        self.detail = f"`{field}`: {detail}" if field else detail


class Refusal(BaseModel):
    detail: str
    field: str | None


class Common(BaseModel, strict=True, allow_inf_nan=False):
    """An option that is left out has the server's value."""

    model: str | None = Field(None, description="If given, it must be the server's own.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="The same holds here.")


class _Body(Common):
    """Give exactly one of `question`, `prompt` and `messages`. Unknown fields are ignored."""

    question: str | None = Field(None, examples=["What is 12 times 7?"])
    prompt: str | list[dict[str, Any]] | None = None
    messages: list[dict[str, Any]] | None = None
    id: str | int | float | None = None
    gold: _Answer | Annotated[list[_Answer], Field(min_length=1)] | _Json | None = None
    correct: bool | None = None
    context: str | list[str] | None = None
    image: str | None = Field(None, description="A data URL.")
    images: list[str] | None = None
    system: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    tools: list[dict[str, Any]] | None = None


class Ask(_Body):
    """A record with no paths."""

    paths: None = Field(None, description="Paths are for /v1/score.")


class Check(Ask):
    """A record with a reply from anywhere. With `sentences`, each is checked against `context`."""

    reply: _Answer | _Json
    sentences: bool = False
    unsupported: list[Any] | None = None


class Scoring(_Body):
    """A record with its paths. OpenAI-style `choices` may take their place."""

    model_config = ConfigDict(title="Score")

    paths: Annotated[list[str], Field(min_length=1, max_length=MAX_PATHS)]


@dataclass(frozen=True, kw_only=True)
class Result(Estimate):
    """An output line, as of `pyuqfast run`."""

    index: SkipJsonSchema[None] = None
    origin: SkipJsonSchema[None] = None
    schema: int
    id: str | int | float | None
    gold: _Answer | list[_Answer] | _Json | None = None
    correct: bool | None = None
    grades: dict[str, bool] | list[bool] | None = None
    question: str | None = None


def options_class(kind: type[Common]) -> type[Options]:
    return options.Scoring if kind is Scoring else Sampling


def schema_of(kind: type[Common]) -> dict[str, Any]:
    """Describe a body's own fields and its options."""
    schema = kind.model_json_schema()
    schema["properties"] |= options_class(kind).model_json_schema()["properties"]
    return schema


def unpacked(body: bytes, encoding: str, most_bytes: int) -> bytes:
    """Undo a `Content-Encoding`, but unpack no more than `most_bytes`."""
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in ("deflate", *_FORMATS):
        raise RefusalError(415, "Its Content-Encoding must be gzip, deflate or zstd.", "body")
    try:
        if encoding == "deflate":
            return zlib.decompressobj().decompress(body, most_bytes)
        with xopen(io.BytesIO(body), "rb", threads=0, format=_FORMATS[encoding]) as file:
            return file.read(most_bytes)
    except Exception:  # each codec has errors of its own
        raise RefusalError(400, f"It is not valid {encoding}.", "body") from None


def parts_of_a_form(body: bytes, content_type: str) -> dict[str, bytes]:
    """Split a multipart form, in which TypeSafe's client sends its images."""
    heading = f"Content-Type: {content_type}\r\n\r\n".encode("latin-1")
    form: Any = email.message_from_bytes(heading + body, policy=email.policy.HTTP)
    return {
        str(part.get_param("name", header="content-disposition")): part.get_payload(decode=True)
        or b""
        for part in form.iter_parts()
    }


def json_object(body: bytes) -> dict[str, Any]:
    try:
        values = json_rows.parse(body.decode("utf-8-sig"))
    except ValueError as error:
        reason = "It is not UTF-8." if isinstance(error, UnicodeError) else str(error)
        raise RefusalError(400, reason, "body") from None
    if not isinstance(values, dict):
        raise RefusalError(422, "It must be a JSON object.", "body")
    return values


def by_key(values: dict[str, Any]) -> dict[str, Any]:
    """Read a body's fields as a file's are read: names match in any case, and null is no value."""
    return {key(name): value for name, value in values.items() if value is not None}


def validated(values: dict[str, Any], kind: type[_M]) -> _M:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = str(first["loc"][0]) if first["loc"] else "body"
        raise RefusalError(422, f"{first['msg']}.", field) from None


def entry_in(values: dict[str, Any], route: type[Ask | Scoring]) -> tuple[Entry, str]:
    """Read a body as a row of a file is read. Also return the name that it has for its prompt."""
    if route is not Check and "reply" in values:
        raise RefusalError(422, "Send a record that has a reply to /v1/check.", "reply")
    columns = Columns()
    if route is Check:
        if not isinstance(sentences := values.get("sentences", False), bool):
            raise RefusalError(422, "It must be true or false.", "sentences")
        columns = Columns(reply="reply", kind="sentences" if sentences else None)

    entry = entry_of(Row("request", values), columns)
    has_paths = entry.inputs.has_paths or "paths" in values
    if has_paths and route is not Scoring:
        raise RefusalError(422, "Send a record that has paths to /v1/score.", "paths")
    names = [name for name in PROMPT_FIELDS if name in values]
    if len(names) != 1:
        field = names[-1] if names else "question"
        raise RefusalError(422, "Give exactly one of `question`, `prompt` and `messages`.", field)
    if route is Scoring and not has_paths:
        raise RefusalError(422, "Give the paths that are to be scored.", "paths")
    return entry, names[0]
