"""What stands between a client and the model."""

import asyncio
import itertools
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from pyuqfast import registry
from pyuqfast.calibration.policy import traffic_of
from pyuqfast.engine.background import Background
from pyuqfast.engine.remote.connection import ReplyError
from pyuqfast.engine.requests import Job, SampleRequest
from pyuqfast.errors import CapacityError, InputError, ModelError, SamplerError
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.answer import AnswerRecord
from pyuqfast.options import Deciding, Options, Sampling
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.pipeline.result_lines import graded_result
from pyuqfast.records.entries import Entry
from pyuqfast.records.results import Result
from pyuqfast.serving import bodies, chat, decisions
from pyuqfast.serving.any_request import estimate_of_any
from pyuqfast.serving.bodies import RefusalError
from pyuqfast.serving.completions import Reply
from pyuqfast.serving.metrics import Metrics

_Body = bodies.Ask | bodies.Scoring

_Decisions = decisions.Decisions | decisions.SystemOne
_ALIASES = "jev-", "gpt-"  # the clients for decisions name their makers' models
_BODY_SECONDS = 30  # a client that sends nothing may not keep its place
_IDLE_SECONDS = 1.0  # then the batch's keys and values are freed
_HUNG_UP = 499  # nginx's code; it appears only in the metrics
_STATUSES = {ModelError: 500, SamplerError: 502, CapacityError: 503}
_EVENTS = "text/event-stream"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Config:
    sampling: dict[str, Any]  # the options that the server was given
    max_queue: int
    max_body_bytes: int
    api_key: str | None
    checks: bool = False  # whether a chat gets the model's ordinary reply, and the check of it
    names: tuple[str, ...] = ()  # of the model, in place of its own


def _own_error(refusal: RefusalError) -> tuple[int, dict[str, Any]]:
    return refusal.status, {"detail": refusal.detail, "field": refusal.field}


_ERRORS = dict.fromkeys(["chat", "models", "decisions"], chat.error)
_ERRORS["systemone"] = decisions.error_of_system_one


class Service:
    def __init__(self, pipeline: Pipeline, config: Config) -> None:
        self._pipeline = pipeline
        self._config = config
        self._held = 0  # requests
        self._started = int(time.time())
        fitted = traffic_of(pipeline.policy) if pipeline.policy else None
        self.metrics = Metrics(lambda: self._held, fitted)

        with_defaults = pipeline.for_call(config.sampling)
        mode = pipeline.policy and pipeline.policy.settings.get("mode")
        if mode in ("ask", "check"):  # so that defaults which do not suit the policy are refused
            with_defaults.check_kind(AnswerRecord, "check" if config.checks else mode, None)
        if mode == "decide":  # so that the first request does not wait for the embedder
            pipeline.for_call({}).check_kind(registry.named("decisions").record, mode, "decisions")
        self._settings = with_defaults.settings
        self._names = config.names or (self._settings["model"],)
        own_need = with_defaults.sampling.n_paths * with_defaults.sampling.max_new_tokens
        self._most_tokens = max(pipeline.executor.batch_tokens, 2 * own_need)
        self._loop = Background(pipeline.executor, _IDLE_SECONDS)

    async def handle(
        self, request: Request, route: str, reply: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        started = time.perf_counter()
        try:
            self._check_key(request)
            if self._held >= self._config.max_queue:
                raise RefusalError(429, "The queue is full: try again shortly.")
            self._held += 1
            try:
                response = await reply(request)
            finally:
                self._held -= 1
            self.metrics.seconds.labels(route).observe(time.perf_counter() - started)
        except RefusalError as refusal:
            status, content = _ERRORS.get(route, _own_error)(refusal)
            response = _json(content, status, refusal.headers)
        self.metrics.requests.labels(route, response.status_code).inc()
        return response

    async def record(self, kind: type[_Body], request: Request) -> Response:
        values = bodies.by_key(await self._body(request))
        entry, prompt = bodies.entry_in(values, kind)
        body = bodies.validated(values, bodies.Common)
        self._check_model(body.model, 422)
        paths = "paths" if kind is bodies.Scoring else "n_paths"
        names = {"prompt": prompt, "mode": "paths", "paths": paths, "n_paths": paths}
        done = self._submit(self._record_job(entry, body, bodies.options_class(kind), values))
        await _first_of(request, done)
        result = _result(done, names)
        self.metrics.count(result.estimate)
        question = None if result.correct is None else result.question
        return _json(replace(result, question=question).line())

    def _record_job(
        self, entry: Entry, body: bodies.Common, options: type[Options], values: dict[str, Any]
    ) -> Job[Result]:
        self._check_template(body)
        given = options.among(values).given()
        pipeline = self._pipeline.for_call(self._config.sampling | given)
        return (yield from graded_result(pipeline, entry))

    async def decide(self, kind: type[_Decisions], request: Request) -> Response:
        values = bodies.by_key(await self._body(request))
        body = bodies.validated(values, kind)
        if not (body.model or "").startswith(_ALIASES):
            self._check_model(body.model, 404)
        done = self._submit(self._decision_job(body, values))
        await _first_of(request, done)
        estimate = _result(done, dict.fromkeys(["prompt", "input"], body.input_name))
        self.metrics.count(estimate)
        return _json(body.reply(estimate, self._names[0]))

    def _decision_job(self, body: _Decisions, values: dict[str, Any]) -> Job[Estimate]:
        """The server's options of sampling hold only for a request that asks for paths."""
        self._check_template(body)
        values = {name: x for name, x in values.items() if (name, x) != ("n_paths", 0)}
        options = dict(self._config.sampling)
        if "n_paths" not in values:
            options = Deciding.among(options).given()
        options |= Sampling.among(values).given() | Deciding.among(values).given()
        pipeline = self._pipeline.for_call(options)
        return (yield from estimate_of_any(pipeline, registry.record_for(body.inputs())))

    async def chat_completion(self, request: Request) -> Response:
        raw = await self._body(request)
        values = bodies.by_key(raw)
        is_relayed = self._config.checks and self._pipeline.upstream is not None
        body = chat.parse(values, is_relayed=is_relayed)
        self._check_model(body.model, 404)
        limit = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        names = {"prompt": "messages", "paths": "n_paths", "max_new_tokens": limit}
        names["schema"] = "tools" if body.tools else "response_format"
        chunks = asyncio.Queue[Any]()
        loop = asyncio.get_running_loop()
        reply = Reply(
            body,
            self._names[0],
            lambda x: loop.call_soon_threadsafe(chunks.put_nowait, x),
            # Frameworks ask OpenAI's client for the raw response, and build a reply of their own.
            is_for_a_framework="x-stainless-raw-response" in request.headers,
        )
        done = self._submit(self._chat_job(reply, body, values, raw if is_relayed else None))
        done.add_done_callback(lambda _: chunks.put_nowait(None))
        first = asyncio.ensure_future(chunks.get())
        await _first_of(request, done, first if body.stream else done)
        if done.done():  # a refusal still gets its status
            _result(done, names)
        if not body.stream:
            return _json(await first)
        return StreamingResponse(self._events(await first, chunks, done, names), media_type=_EVENTS)

    def _chat_job(
        self, reply: Reply, body: chat.Chat, values: dict[str, Any], relayed: Any
    ) -> Job[None]:
        """`relayed` is the request as it came, if another server is to write the reply."""
        for image in body.images():  # so that no other server is made to fetch one either
            image.check_source()
        if not relayed:  # otherwise that server judges the options of the reply
            self._check_template(body)
        own = {name: x for name, x in values.items() if name in chat.OF_THE_CHECK or not relayed}
        options = self._config.sampling | Sampling.among(own).given()
        if self._config.checks:
            estimate = yield from self._checked_chat(reply, body, values, options, relayed)
        else:
            if body.n > 1:  # each choice is a path
                n_paths = max(Sampling.among(options).n_paths, body.n)
                options |= {"n_paths": n_paths, "early_stop": False}
            estimate = yield from reply.voted(self._pipeline.for_call(options))
        self.metrics.count(estimate)

    def _checked_chat(
        self,
        reply: Reply,
        body: chat.Chat,
        values: dict[str, Any],
        options: dict[str, Any],
        relayed: Any,
    ) -> Job[Estimate]:
        of_the_reply = Sampling.among(options)
        seed = values["seed"] if type(values.get("seed")) is int else of_the_reply.seed
        of_the_check = {name: options[name] for name in chat.OF_THE_CHECK if name in options}
        of_the_check["seed"] = abs(seed) + 1  # so that no path repeats the reply's random stream
        pipeline = self._pipeline.for_call(self._config.sampling | of_the_check)
        if relayed:
            return reply.relayed(pipeline, pipeline.upstream, relayed)
        if "max_new_tokens" not in values:  # the server's limit is for the check's paths
            limit = self._most_tokens // 2 // body.n
            of_the_reply = of_the_reply.model_copy(update={"max_new_tokens": limit})
        return reply.checked(pipeline, of_the_reply)

    async def _events(
        self,
        chunk: Any,
        chunks: asyncio.Queue[Any],
        done: asyncio.Future[Any],
        names: dict[str, str],
    ) -> AsyncIterator[str]:
        """Starlette cancels this if the client hangs up."""
        self._held += 1
        try:
            while chunk is not None:
                yield f"data: {json.dumps(chunk)}\n\n"
                chunk = await chunks.get()
            _result(done, names)
        except RefusalError as refusal:
            yield f"data: {json.dumps(chat.error(refusal)[1])}\n\n"
        finally:
            self._held -= 1
            done.cancel()
        yield "data: [DONE]\n\n"

    async def models(self, request: Request) -> Response:
        name = request.path_params.get("name")
        self._check_model(name, 404)
        card = {"object": "model", "created": self._started, "owned_by": "pyuqfast"}
        cards = [{"id": one} | card for one in ([name] if name else self._names)]
        about = {
            "description": "Served by pyuqfast.",
            "release_date": time.strftime("%Y-%m-%d", time.gmtime(self._started)),
        }
        for_typesafe = [{"name": one} | about for one in self._names]
        return _json(
            cards[0] if name else {"object": "list", "data": cards, "models": for_typesafe}
        )

    def _check_model(self, name: str | None, status: int) -> None:
        if name not in (None, *self._names):
            own = ", ".join(self._names)
            raise RefusalError(status, f"This server runs {own}, and loads no other.", "model")

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key := self._config.api_key:
            right = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
            if not right or scheme.lower() != "bearer":
                raise RefusalError(401, "Send the API key as `Authorization: Bearer KEY`.")

    async def _body(self, request: Request) -> dict[str, Any]:
        limit = self._config.max_body_bytes
        body = bytearray()
        too_large = RefusalError(413, f"It is larger than {limit:,} bytes.", "body")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise RefusalError(408, f"It took over {_BODY_SECONDS} s to arrive.", "body") from None
        except ClientDisconnect:
            raise RefusalError(_HUNG_UP, "The client hung up.") from None
        encoding = request.headers.get("content-encoding", "identity")
        unpacked = bodies.unpacked(bytes(body), encoding, limit + 1)
        if len(unpacked) > limit:
            raise too_large
        content_type = request.headers.get("content-type", "")
        if content_type.lower().startswith("multipart/form-data"):
            return decisions.with_their_parts(bodies.parts_of_a_form(unpacked, content_type))
        return bodies.json_object(unpacked)

    def _check_template(self, body: bodies.Common) -> None:
        own = self._settings["chat_template_kwargs"] or {}
        if body.chat_template_kwargs not in (None, own):
            message = f"This server has {json.dumps(own)}: set others with --chat-template-kwargs."
            raise InputError(message, "chat_template_kwargs")

    def _submit(self, job: Job[Any]) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._loop.submit(self._within_limit(job)))

    def _within_limit(self, job: Job[Any]) -> Job[Any]:
        """Run a job whose first request, and each that samples, must fit the server's limit."""
        reply: Any = None
        for count in itertools.count():
            try:
                step = job.throw(reply) if isinstance(reply, Exception) else job.send(reply)
            except StopIteration as stop:
                return stop.value
            tokens = getattr(step, "most_tokens", 0)
            if tokens > self._most_tokens and (not count or isinstance(step, SampleRequest)):
                limit = f"this server's limit is {self._most_tokens:,}: use fewer or shorter ones."
                reply = InputError(f"The paths could take {tokens:,} tokens, and {limit}", "paths")
                continue
            try:
                reply = yield step
            except Exception as error:
                reply = error


async def _first_of(request: Request, done: asyncio.Future[Any], *others: Any) -> None:
    """Wait for the job or another future. If the client hangs up first, the job is cancelled."""
    # Once the body is read, the next message says that the client has gone.
    gone = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait({done, gone, *others}, return_when=asyncio.FIRST_COMPLETED)
    finally:
        if not any(future.done() for future in (done, *others)):
            done.cancel()
        gone.cancel()


def _result(done: asyncio.Future[Any], names: dict[str, str]) -> Any:
    """Return a job's result, or raise its refusal. `names` are the body's for our fields."""
    if done.cancelled():
        raise RefusalError(_HUNG_UP, "The client hung up.")
    if isinstance(error := done.exception(), InputError):
        raise RefusalError(422, str(error), names.get(error.field, error.field))
    if isinstance(error, ReplyError) and (error.is_refusal or error.status == 429):
        refusal = RefusalError(error.status, str(error))
        refusal.passed_on = error.fields
        refusal.headers = {n: error.headers[n] for n in ("Retry-After",) if n in error.headers}
        raise refusal
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            raise RefusalError(status, str(error))
    if error:
        logging.getLogger(__name__).error("A request failed.", exc_info=error)
        raise RefusalError(500, "The model failed: see the server's log.")
    return done.result()


def _json(
    content: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    text = json.dumps(content, allow_nan=False)
    return Response(text, status, headers or _HEADERS.get(status), "application/json")
