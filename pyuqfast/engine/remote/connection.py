"""Requests to a server: many at once, each with a time limit, and tried again where that helps."""

import asyncio
import base64
import contextlib
import functools
import json
import os
import random
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

import httpx2
import tenacity

from pyuqfast import _checks
from pyuqfast.errors import InputError, PromptFailedError, SamplerError

_T = TypeVar("_T")

_BUSY = (408, 409, 429, 502, 503, 504)  # as is a server that cannot be reached
_REFUSED = (400, 413, 422)
_FAULT_RETRIES = 3  # a 500 or a malformed reply seldom heals by waiting longer
_BACKOFF = tenacity.wait_exponential(0.5, max=30) + tenacity.wait_random(0, 0.25)  # seconds
_LONGEST_RETRY_AFTER = 120
_CONNECT_SECONDS = 10
_ALIVE_SECONDS = 3


class ReplyError(SamplerError):
    """The server answered, but not with a result. `status` is 200 for a malformed one."""

    def __init__(self, message: str, reply: httpx2.Response) -> None:
        super().__init__(message)
        self.status = reply.status_code
        self.headers = reply.headers
        self.fields: dict[str, Any] = {}  # of an error in OpenAI's format
        with contextlib.suppress(LookupError, TypeError, ValueError):
            error = reply.json()["error"]
            self.fields = {n: error[n] for n in ("code", "param") if isinstance(error[n], str)}

    def __reduce__(self) -> tuple[Any, ...]:
        return SamplerError, self.args

    @property
    def is_refusal(self) -> bool:
        return self.status in _REFUSED


def _loads(text: str) -> Any:
    """A log-probability of -Infinity is not JSON. OpenAI's API writes -9999 for it."""
    return json.loads(text, parse_constant=lambda _: -9999.0)


@functools.cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Start this process's event loop. Neither sockets nor threads survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="pyuqfast requests", daemon=True).start()
    return loop


_LOOP_LOCK = threading.Lock()
os.register_at_fork(
    before=_LOOP_LOCK.acquire, after_in_parent=_LOOP_LOCK.release, after_in_child=_LOOP_LOCK.release
)


def submit(work: Coroutine[Any, Any, _T]) -> Future[_T]:
    """Cancelling the result closes the request's socket, which makes a server drop it."""
    with _LOOP_LOCK:
        return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


class Connection:
    """The key is `api_key` or else ``$key_variable``. It is struck from every message."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        key_variable: str,
        timeout: float,
        max_retries: int,
        concurrency: int,
    ) -> None:
        parts = urlsplit(url if isinstance(url, str) else "")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("The server's URL must be like http://127.0.0.1:8000/v1.")
        if not _checks.real_number("timeout", timeout) > 0:
            raise ValueError(f"timeout must be positive, and it is {timeout}.")
        if api_key is not None and not isinstance(api_key, str):
            raise TypeError(f"api_key must be a string, not {type(api_key).__name__}.")
        self.url = parts._replace(path=parts.path.rstrip("/"))
        self.name = f"The server at {parts.netloc.rpartition('@')[2]}"
        self._api_key = api_key
        self._key_variable = key_variable
        self._timeout = timeout
        self.max_retries = _checks.whole_number("max_retries", max_retries, 0)
        self.concurrency = _checks.whole_number("concurrency", concurrency, 1)
        self._clients: dict[int, tuple[httpx2.AsyncClient, asyncio.Semaphore]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clients": {}}

    @property
    def _key(self) -> str:
        return (self._api_key or os.environ.get(self._key_variable) or "").strip()

    def _client(self) -> tuple[httpx2.AsyncClient, asyncio.Semaphore]:
        if os.getpid() not in self._clients:
            if not (self._key.isascii() and self._key.isprintable()):
                raise SamplerError("The API key holds characters that no header can.")
            client = httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {self._key or 'none'}"},
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                # Servers close an idle socket after 5 s, and a request must not race that.
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
                follow_redirects=True,
            )
            self._clients[os.getpid()] = client, asyncio.Semaphore(self.concurrency)
        return self._clients[os.getpid()]

    async def request(
        self,
        path: str,
        body: dict[str, Any] | None,
        read: Callable[[Any], _T],
        retries: int | None = None,
        parse: Callable[[str], Any] = json.loads,
    ) -> _T:
        """POST `body`, or GET. `read` takes the reply's JSON, and raises if that is malformed."""
        client, places = self._client()
        url = self.url._replace(path=path).geturl()
        method = "GET" if body is None else "POST"
        faults = 0

        async def attempt() -> _T:
            nonlocal faults
            try:
                async with places, asyncio.timeout(self._timeout):
                    reply = await client.request(method, url, json=body)
            except TimeoutError:
                raise SamplerError(f"{self.name} timed out after {self._timeout:g} s.") from None
            except httpx2.HTTPError as error:
                reason = self._redacted(str(error) or type(error).__name__)
                raise SamplerError(f"{self.name} could not be reached: {reason}") from None
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                if reply.is_success:
                    return read(parse(reply.text))
            if reply.status_code not in _BUSY:
                faults += _FAULT_RETRIES + 1 if reply.is_client_error else 1
            raise self._failure(reply)

        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, SamplerError) and faults <= _FAULT_RETRIES
            ),
            stop=tenacity.stop_after_attempt(
                1 + (self.max_retries if retries is None else retries)
            ),
            wait=_pause,
            reraise=True,
        )(attempt)

    async def relay(self, path: str, body: dict[str, Any], hear: Callable[[Any], object]) -> None:
        """POST `body` once. `hear` gets the reply's JSON, or that of each event of a stream."""
        client, _ = self._client()
        url = self.url._replace(path=path).geturl()
        try:
            async with client.stream("POST", url, json=body, timeout=self._timeout) as reply:
                if reply.is_success and body.get("stream"):
                    async for event in httpx2.EventSource(reply):
                        if (data := event.data.strip()) not in ("", "[DONE]"):
                            hear(_loads(self._redacted(data) if '"error"' in data[:16] else data))
                    return
                await reply.aread()
                if not reply.is_success:
                    raise self._failure(reply)
                hear(_loads(reply.text))
        except (httpx2.HTTPError, ValueError) as error:
            reason = self._redacted(str(error) or type(error).__name__)
            raise SamplerError(f"{self.name} gave no whole reply: {reason}") from None

    async def check_alive(self, path: str) -> None:
        """Raise SamplerError unless the server answers soon. It passes the queue of requests."""
        url = self.url._replace(path=path).geturl()
        try:
            reply = await self._client()[0].get(url, timeout=_ALIVE_SECONDS)
        except httpx2.HTTPError as error:
            raise SamplerError(
                f"{self.name} could not be reached: {type(error).__name__}"
            ) from None
        if reply.is_server_error or reply.status_code in (401, 403):
            raise self._failure(reply)

    def _failure(self, reply: httpx2.Response) -> ReplyError:
        what = "sent no completion" if reply.is_success else f"answered {reply.status_code}"
        advice = {401: f" Set ${self._key_variable}.", 404: " Check its URL and the model's name."}
        message = f"{self.name} {what}: {self._redacted(reply.text)}"
        return ReplyError(message + advice.get(reply.status_code, ""), reply)

    def _redacted(self, text: str) -> str:
        """Strike the credentials from a server's text, which may quote the request's headers."""
        user = unquote(self.url.username or "")
        password = unquote(self.url.password or "")
        basic = base64.b64encode(f"{user}:{password}".encode()).decode().rstrip("=")
        # With no password, the user's name is often a token.
        secrets = [self._key, self.url.password or "", password or user]
        if user or password:
            secrets.append(basic)
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            escaped = json.dumps(secret)[1:-1]
            for form in secret, escaped, escaped.replace("/", "\\/"), quote(secret, safe=""):
                text = text.replace(form, "[key]")
        return " ".join(text.split())[:400]


async def with_cause(
    attempt: Callable[[], Awaitable[_T]], trial: Callable[[], Awaitable[Any]]
) -> _T:
    """If `attempt` fails, a trivial `trial` shows whether the prompt or the server is at fault."""
    try:
        return await attempt()
    except ReplyError as error:
        if not (error.is_refusal or error.status in (200, 500)):
            raise
        await trial()
        if error.is_refusal:
            raise InputError(f"The server refused the prompt. {error}") from None
    try:  # it may have come back to life just before the trial
        return await attempt()
    except ReplyError as error:
        await trial()
        raise PromptFailedError(f"The server fails on this prompt. {error}") from None


def _pause(state: Any) -> float:
    return _retry_after(getattr(state.outcome.exception(), "headers", {}), _BACKOFF(state))


def _retry_after(headers: Mapping[str, str], default: float) -> float:
    """Read the seconds to wait, which a server gives in milliseconds, in seconds or as a date."""
    readers: list[Callable[[], float]] = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for read in readers:
        with contextlib.suppress(KeyError, ValueError):
            return min(max(0.0, read()), _LONGEST_RETRY_AFTER)
    return default


def numeric_seed(seed: str) -> int:
    return hash(random.Random(seed).getstate()[1]) % 2**31
