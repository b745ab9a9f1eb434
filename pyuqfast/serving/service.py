"""What stands between a client and the model."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from pyuqfast.completions import text_of
from pyuqfast.errors import CapacityError, InputError, ModelError, SamplerError, checking
from pyuqfast.method.render import Prompt
from pyuqfast.pipeline import Pipeline, Plan
from pyuqfast.records.process import Processor
from pyuqfast.requests import Job
from pyuqfast.sampling import Sampling
from pyuqfast.serving import bodies, chat
from pyuqfast.serving.bodies import RefusalError
from pyuqfast.serving.metrics import Metrics
from pyuqfast.serving.worker import Order, Worker

_Body = bodies.Ask | bodies.Scoring

_BODY_SECONDS = 30  # a client that sends nothing may not keep its place
_HUNG_UP = 499  # nginx's code; it appears only in the metrics
_STATUSES = {ModelError: 500, SamplerError: 502, CapacityError: 503}
_EVENTS = "text/event-stream"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Config:
    sampling: Sampling
    seeded: bool  # if not, each request draws its own seed
    measures: tuple[str, ...]
    max_queue: int
    max_body_bytes: int
    api_key: str | None


class Service:
    def __init__(self, pipeline: Pipeline, config: Config) -> None:
        self._pipeline, self._config, self._held = pipeline, config, 0
        self._plan = pipeline.plan(config.measures)  # nothing else changes the server's model
        own_need = config.sampling.n_paths * config.sampling.max_new_tokens
        self._most_tokens = max(pipeline.executor.batch_tokens, 2 * own_need)
        self.worker = Worker(pipeline.executor)
        self.metrics, self._started = Metrics(lambda: self._held), int(time.time())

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
            own = refusal.status, {"detail": refusal.detail, "field": refusal.field}
            status, content = own if route in ("ask", "score") else chat.error(refusal)
            response = _json(content, status)
        self.metrics.requests.labels(route, response.status_code).inc()
        return response

    async def record(self, kind: type[_Body], request: Request) -> Response:
        body = bodies.parse(await self._body(request), kind)
        self._check_model(body.model, 422)
        paths = "n_paths" if kind is bodies.Ask else "paths"
        names = {"prompt": body.prompt_fields[0], "mode": "paths", "paths": paths, "n_paths": paths}
        line = await self._result(request, self._record_job(body), names)
        self.metrics.count(line)
        return _json(line)

    def _record_job(self, body: _Body) -> Job[dict[str, Any]]:
        processor = Processor(self._pipeline, *self._settings(body))
        return (yield from processor.job(body.record(), forgiving=False))

    async def chat_completion(self, request: Request) -> Response:
        body = chat.parse(await self._body(request))
        self._check_model(body.model, 404)
        limit = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        names = {"prompt": "messages", "paths": "n_paths", "max_new_tokens": limit}
        whole = await self._result(request, self._chat_job(body), names)
        self.metrics.count(whole["estimate"])
        if not body.stream:
            return _json(whole)
        return Response("".join(chat.events(whole, body.stream_options)), media_type=_EVENTS)

    def _chat_job(self, body: chat.Chat) -> Job[dict[str, Any]]:
        (plan, sampling), pipeline = self._settings(body), self._pipeline
        prompt: Prompt = body.messages
        # A policy that was fitted on questions holds for a lone message, once that is put as one.
        for_questions = pipeline.policy and pipeline.policy.settings.get("prompt") == "text"
        if for_questions and [message.get("role") for message in body.messages] == ["user"]:
            with checking("prompt"):
                prompt = text_of(body.messages[0].get("content"))
        plan = pipeline.plan_to_ask(plan, sampling)
        estimate, (sampled,) = yield from pipeline.ask_with_paths(prompt, sampling, plan)
        return chat.completion(self._plan.settings["model"], estimate, sampled)

    async def models(self, request: Request) -> Response:
        self._check_model(name := request.path_params.get("name"), 404)
        card = {"id": self._plan.settings["model"], "object": "model", "created": self._started}
        card["owned_by"] = "pyuqfast"
        return _json(card if name else {"object": "list", "data": [card]})

    def _check_model(self, name: str | None, status: int) -> None:
        if name not in (None, own := self._plan.settings["model"]):
            raise RefusalError(status, f"This server runs {own}, and loads no other.", "model")

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key := self._config.api_key:
            right = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
            if not right or scheme.lower() != "bearer":
                raise RefusalError(401, "Send the API key as `Authorization: Bearer KEY`.")

    async def _body(self, request: Request) -> bytes:
        limit, body = self._config.max_body_bytes, bytearray()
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
        return bytes(body)

    def _settings(self, body: bodies.Options) -> tuple[Plan, Sampling]:
        sampling, own = self._config.sampling, self._plan.settings.get("chat_template_kwargs", {})
        if body.chat_template_kwargs not in (None, own):
            message = f"This server has {json.dumps(own)}: set others with --chat-template-kwargs."
            raise InputError(message, "chat_template_kwargs")
        options: dict[str, Any] = {} if self._config.seeded else {"seed": secrets.randbits(63)}
        options |= body.model_dump(include=set(vars(sampling)), exclude_none=True)
        plan = self._plan if body.measures is None else self._plan.measuring(body.measures)
        return plan, replace(sampling, **options)

    async def _result(self, request: Request, job: Job[Any], names: dict[str, str]) -> Any:
        """`names` are those that the request has for the parts of the input."""
        self.worker.submit(order := Order(job, self._most_tokens))
        # Once the body is read, the next message says that the client has gone.
        gone = asyncio.ensure_future(request.receive())
        gone.add_done_callback(lambda _: setattr(order, "dropped", True))
        try:
            await asyncio.wait([done := asyncio.wrap_future(order.outcome)])
            error = done.cancelled() or done.exception()
            if gone.done():
                raise RefusalError(_HUNG_UP, "The client hung up.")
        finally:
            gone.cancel()
        if isinstance(error, InputError):
            raise RefusalError(422, str(error), names.get(error.field, error.field))
        for kind, status in _STATUSES.items():
            if isinstance(error, kind):
                raise RefusalError(status, str(error))
        if isinstance(error, BaseException):
            logging.getLogger(__name__).error("A request failed.", exc_info=error)
            raise RefusalError(500, "The model failed: see the server's log.")
        return done.result()


def _json(content: dict[str, Any], status: int = 200) -> Response:
    text = json.dumps(content, allow_nan=False)
    return Response(text, status, _HEADERS.get(status), "application/json")
