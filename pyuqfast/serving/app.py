"""The routes."""

import functools
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer

from pyuqfast import __version__
from pyuqfast.errors import SamplerError
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.serving import bodies, chat, decisions, metrics
from pyuqfast.serving.service import Config, Service


def create_app(pipeline: Pipeline, config: Config) -> FastAPI:
    service = Service(pipeline, config)

    app = FastAPI(title="pyuqfast", version=__version__)
    keyed: dict[str, Any] = {}
    if config.api_key:
        keyed["dependencies"] = [Depends(HTTPBearer(auto_error=False))]

    def documented(kind: type[bodies.Common]) -> dict[str, Any]:
        """The routes read their own bodies, so that a refusal comes before the reading."""
        content = {"application/json": {"schema": bodies.schema_of(kind)}}
        body = {"openapi_extra": {"requestBody": {"required": True, "content": content}}}
        refusals = (400, 401, 408, 413, 422, 429, 500, 502, 503)
        replies = {
            "response_model": bodies.Result,
            "responses": {status: {"model": bodies.Refusal} for status in refusals},
        }
        return {
            **body,
            **keyed,
            **(replies if issubclass(kind, (bodies.Ask, bodies.Scoring)) else {}),
        }

    @app.post("/v1/ask", **documented(bodies.Ask))
    async def ask(request: Request) -> Response:
        """Sample paths, vote, and score."""
        return await service.handle(request, "ask", functools.partial(service.record, bodies.Ask))

    @app.post("/v1/check", **documented(bodies.Check))
    async def check(request: Request) -> Response:
        """Score a reply's answer under the model's own paths, or its sentences on a context."""
        reply = functools.partial(service.record, bodies.Check)
        return await service.handle(request, "check", reply)

    @app.post("/v1/score", **documented(bodies.Scoring))
    async def score(request: Request) -> Response:
        """Vote on the paths given, and score."""
        reply = functools.partial(service.record, bodies.Scoring)
        return await service.handle(request, "score", reply)

    @app.post("/v1/chat/completions", **documented(chat.Chat))
    async def chat_completions(request: Request) -> Response:
        """As OpenAI's. The reply is what the model wrote, and has an `estimate`."""
        return await service.handle(request, "chat", service.chat_completion)

    @app.post("/v1/decisions", **documented(decisions.Decisions))
    async def openai_decisions(request: Request) -> Response:
        """Typed questions about one input, as OpenAI's API takes them."""
        return await service.handle(
            request, "decisions", functools.partial(service.decide, decisions.Decisions)
        )

    @app.post("/v1/systemone", **documented(decisions.SystemOne))
    async def system_one(request: Request) -> Response:
        """The same, as TypeSafe's API takes them."""
        return await service.handle(
            request, "systemone", functools.partial(service.decide, decisions.SystemOne)
        )

    @app.get("/v1/models", **keyed)
    async def models(request: Request) -> Response:
        """As OpenAI's."""
        return await service.handle(request, "models", service.models)

    @app.get("/v1/models/{name:path}", **keyed)
    async def model(request: Request, name: str) -> Response:
        """As OpenAI's."""
        return await service.handle(request, "models", service.models)

    @app.get("/health")
    def health(response: Response) -> dict[str, str]:
        """The port opens only once the model is loaded. It is 503 while its server is away."""
        try:
            (pipeline.sampler or pipeline.executor).check_alive()
        except SamplerError:  # this route needs no key, so it says no more
            response.status_code = 503
            return {"status": "unavailable", "backend": pipeline.executor.backend}
        return {"status": "ok", "backend": pipeline.executor.backend}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """In Prometheus's text format."""
        return Response(service.metrics.text(), media_type=metrics.CONTENT_TYPE)

    return app
