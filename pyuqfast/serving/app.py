"""The routes, and what stands between a client and the model."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import prometheus_client as prometheus
from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect

from pyuqfast import __version__
from pyuqfast.errors import CapacityError, InputError, ModelError, SamplerError
from pyuqfast.pipeline import Pipeline
from pyuqfast.records.process import Processor
from pyuqfast.sampling import Sampling
from pyuqfast.serving import bodies
from pyuqfast.serving.bodies import RefusalError
from pyuqfast.serving.worker import Order, Worker

_Body = bodies.Ask | bodies.Scoring

_BODY_SECONDS = 30  # a client that sends nothing may not keep its place
_HUNG_UP = 499  # nginx's code; it appears only in the metrics
_STATUSES = {ModelError: 500, SamplerError: 502, CapacityError: 503}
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
        registry = self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Counter(
            "pyuqfast_requests", "Finished requests.", ["route", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "pyuqfast_request_seconds",
            "Time to a result.",
            ["route"],
            buckets=[2.0**power for power in range(-5, 10)],
            registry=registry,
        )
        held = prometheus.Gauge("pyuqfast_requests_held", "Waiting or running.", registry=registry)
        held.set_function(lambda: self._held)

    async def handle(self, request: Request, route: str, kind: type[_Body]) -> Response:
        started, status = time.perf_counter(), 200
        try:
            self._check_key(request)
            if self._held >= self._config.max_queue:
                raise RefusalError(429, "The queue is full: try again shortly.")
            self._held += 1
            try:
                content = await self._result(request, bodies.parse(await self._body(request), kind))
            finally:
                self._held -= 1
            self._seconds.labels(route).observe(time.perf_counter() - started)
        except RefusalError as refusal:
            status, content = refusal.status, {"detail": refusal.detail, "field": refusal.field}
        self._requests.labels(route, status).inc()
        text = json.dumps(content, allow_nan=False)
        return Response(text, status, _HEADERS.get(status), "application/json")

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

    def _order(self, body: _Body) -> Order:
        if body.model not in (None, self._plan.settings["model"]):
            raise RefusalError(422, "This server runs its own model, and loads no other.", "model")
        sampling = self._config.sampling
        options: dict[str, Any] = {} if self._config.seeded else {"seed": secrets.randbits(63)}
        sampling = replace(
            sampling, **options | body.model_dump(include=set(vars(sampling)), exclude_none=True)
        )
        plan = self._plan if body.measures is None else self._plan.measuring(body.measures)
        job = Processor(self._pipeline, plan, sampling).job(body.record(), forgiving=False)
        return Order(job, self._most_tokens)

    async def _result(self, request: Request, body: _Body) -> dict[str, Any]:
        self.worker.submit(order := self._order(body))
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
            raise RefusalError(422, str(error), _field_at_fault(error.field, body))
        if isinstance(error, (ModelError, SamplerError, CapacityError)):
            raise RefusalError(_STATUSES[type(error)], str(error))
        if isinstance(error, BaseException):
            logging.getLogger(__name__).error("A request failed.", exc_info=error)
            raise RefusalError(500, "The model failed: see the server's log.")
        return done.result()


def _field_at_fault(part: str, body: _Body) -> str:
    """The name that this body has for a part of the input."""
    if part in ("paths", "n_paths"):
        return "n_paths" if isinstance(body, bodies.Ask) else "paths"
    return {"prompt": body.prompt_fields[0], "mode": "paths"}.get(part, part)


def create_app(pipeline: Pipeline, config: Config) -> FastAPI:
    service = Service(pipeline, config)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.worker.stop)

    app = FastAPI(title="pyuqfast", version=__version__, lifespan=lifespan)

    def documented(kind: type[_Body]) -> dict[str, Any]:
        """The routes read their own bodies, so that a refusal comes before the reading."""
        content = {"application/json": {"schema": kind.model_json_schema()}}
        refusals = (400, 401, 408, 413, 422, 429, 500, 502, 503)
        return {
            "response_model": bodies.Result,
            "responses": {status: {"model": bodies.Refusal} for status in refusals},
            "openapi_extra": {"requestBody": {"required": True, "content": content}},
            "dependencies": [Depends(HTTPBearer(auto_error=False))] if config.api_key else [],
        }

    @app.post("/v1/ask", **documented(bodies.Ask))
    async def ask(request: Request) -> Response:
        """Sample paths, vote, and score."""
        return await service.handle(request, "ask", bodies.Ask)

    @app.post("/v1/score", **documented(bodies.Scoring))
    async def score(request: Request) -> Response:
        """Vote on the paths given, and score."""
        return await service.handle(request, "score", bodies.Scoring)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """The port opens only once the model is loaded."""
        return {"status": "ok", "backend": pipeline.executor.backend}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        text = prometheus.generate_latest(service.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    return app
