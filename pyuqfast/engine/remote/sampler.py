"""Draws paths from an OpenAI-compatible server, for a model in this process to score."""

import asyncio
import functools
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from pyuqfast.engine.remote.connection import (
    Connection,
    ReplyError,
    numeric_seed,
    submit,
    with_cause,
)
from pyuqfast.engine.remote.dialects import NEUTRAL, llama_options, options_of
from pyuqfast.engine.remote.upstream import Upstream
from pyuqfast.engine.requests import CompletionRequest
from pyuqfast.errors import InputError, SamplerError
from pyuqfast.options import Draws
from pyuqfast.records import completions
from pyuqfast.records.completions import Completion

API_KEY_VARIABLE = "PYUQFAST_SAMPLER_API_KEY"

# Some APIs refuse these. They are then left out, if they are at their neutral values.
_OPTIONAL = frozenset({*NEUTRAL, "seed"} - {"temperature"})
_OLLAMA = "fp_ollama"  # the fingerprint of its replies
_WILD = Draws(n_paths=4, max_new_tokens=12, temperature=2.0, seed=0)


def _simple(request: CompletionRequest) -> CompletionRequest:
    hello = "Hello" if isinstance(request.prompt, str) else [{"role": "user", "content": "Hi"}]
    return replace(request, prompt=hello, chat_options={})


class OpenAISampler:
    """Samples for a `Scorer`, which still scores with its own model.

    A chat goes to ``/chat/completions`` as messages, and any other prompt to ``/completions``.

    Args:
        base_url: Such as ``http://127.0.0.1:8000/v1``.
        model: The server's name for the model.
        api_key: By default ``$PYUQFAST_SAMPLER_API_KEY``. ``$OPENAI_API_KEY`` is never sent.
        timeout: For the whole of one request, in seconds.
        max_retries: After a time-out, a lost connection, a 429, a 5xx or a malformed reply.
        concurrency: The most requests in flight.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        timeout: float = 120.0,
        max_retries: int = 3,
        concurrency: int = 16,
    ) -> None:
        limits = timeout, max_retries, concurrency
        self._connection = Connection(base_url, api_key, API_KEY_VARIABLE, *limits)
        if not isinstance(model, str) or not model:
            raise ValueError("Give the name that the sampler's server has for its model.")
        self.model = model
        self._upstream = Upstream(self._connection, self._connection.url.path, model)
        # What the server has shown of itself so far.
        self._optional = _OPTIONAL
        self._limit_name = "max_tokens"
        self._is_ollama = False
        self._has_sglangs_fields = False
        self._shares_seeds: bool | None = None

    def __call__(self, request: CompletionRequest) -> Future[list[Completion]]:
        """Ask for one path for each of the request's seeds. The scorer calls this."""
        paths = functools.partial(self._paths, request, request.seeds)
        trial = functools.partial(self._choices, _simple(request), request.seeds[:1])
        return submit(with_cause(paths, trial))

    def check_alive(self) -> None:
        """Raise ConnectionError unless the server answers within a few seconds."""
        submit(self._connection.check_alive(f"{self._connection.url.path}/models")).result()

    async def _paths(self, request: CompletionRequest, seeds: Sequence[str]) -> list[Completion]:
        """`n` is tried for every prompt, since a refusal may hold for that prompt alone."""
        found: list[Completion] = []
        if len(seeds) == 1 or not self._shares_seeds:
            try:
                found = await self._choices(request, seeds)
            except ReplyError as error:
                if len(seeds) == 1 or not error.is_refusal:
                    raise
        alike = len(found) > 1 and len({path.text for path in found}) == 1
        if alike and request.sampling.temperature and await self._has_one_seed(request):
            del found[1:]
        missing = seeds[len(found) :]
        if missing and len(found) > 1:
            return found + await self._paths(request, missing)
        others = [asyncio.ensure_future(self._choices(request, [seed])) for seed in missing]
        try:
            return found + [one for (one,) in await asyncio.gather(*others)]
        finally:
            for other in others:
                other.cancel()

    async def _has_one_seed(self, request: CompletionRequest) -> bool:
        """Whether all the choices of a request get one seed, as they did before SGLang 1.0.

        A sure model also gives equal choices, so this asks for some at a high temperature.
        """
        if self._shares_seeds is None:
            choices = []
            if self._has_sglangs_fields or await self._upstream.is_owned_by("sglang"):
                trial = replace(_simple(request), sampling=_WILD)
                choices = await self._choices(trial, [request.seeds[0]] * _WILD.n_paths)
            self._shares_seeds = len({choice.text for choice in choices}) == 1
        return self._shares_seeds

    async def _choices(self, request: CompletionRequest, seeds: Sequence[str]) -> list[Completion]:
        """Get at least one choice. After a refusal, try the other dialects of the API."""
        optional = self._optional
        limit_name = self._limit_name
        while not self._is_ollama:
            try:
                found = await self._post(request, seeds, optional, limit_name)
            except ReplyError as error:
                if not error.is_refusal:
                    raise
                named = {name for name in optional if name in str(error)}
                if limit_name == "max_tokens" and "max_completion_tokens" in str(error):
                    limit_name = "max_completion_tokens"
                elif named:
                    optional -= named
                elif optional and len(seeds) == 1:  # it does not say which: the rarer ones first
                    rare = optional - {"seed", "top_p"}
                    optional -= rare or optional
                else:
                    raise
            else:
                if "seed" in self._optional - optional:
                    message = "refuses `seed`, so its paths do not repeat."
                    warnings.warn(f"{self._connection.name} {message}", stacklevel=1)
                self._optional = optional
                self._limit_name = limit_name
                if not self._is_ollama:
                    return found
        return await self._from_ollama(request, seeds[0])

    async def _from_ollama(self, request: CompletionRequest, seed: str) -> list[Completion]:
        """Its OpenAI routes always use top_k=40, and put the chat template round a plain prompt."""
        own = dict(request.chat_options)
        stop = own.pop("stop", ())
        form = own.pop("response_format", None)
        if own:
            raise InputError(f"Ollama's own routes cannot honour {next(iter(own))}.")
        messages = () if isinstance(request.prompt, str) else request.prompt
        if any(isinstance(message.get("content"), list) for message in messages):
            raise InputError("Images are not sent to Ollama: use llama-server or vLLM.", "images")
        sampling = request.sampling
        is_chat = not isinstance(request.prompt, str)
        options = llama_options(options_of(sampling), sampling.max_new_tokens)
        options |= {"seed": numeric_seed(seed), "num_predict": sampling.max_new_tokens}
        body: dict[str, Any] = {"model": self.model, "stream": False, "options": options}
        # By default it cuts a long prompt in silence, and we would score paths of another prompt.
        body |= {"truncate": False, "shift": False}
        if stop:
            options["stop"] = stop
        if form:
            body["format"] = form["json_schema"]["schema"]
        body |= {"messages": request.prompt} if is_chat else {"prompt": request.prompt, "raw": True}
        path = self._connection.url.path.removesuffix("/v1") + (
            "/api/chat" if is_chat else "/api/generate"
        )
        try:
            return await self._connection.request(path, body, lambda r: completions.parse(r)[0])
        except ReplyError as error:
            if error.status not in (404, 405):
                raise
            raise SamplerError(
                "Ollama's OpenAI routes ignore top_k, and put the chat template round a plain "
                f"prompt. So {path} must be reachable too. {error}"
            ) from None

    async def _post(
        self,
        request: CompletionRequest,
        seeds: Sequence[str],
        optional: frozenset[str],
        limit_name: str,
    ) -> list[Completion]:
        is_chat = not isinstance(request.prompt, str)
        sampling = request.sampling
        options = options_of(sampling)
        chosen = {name: value for name, value in options.items() if value != NEUTRAL[name]}
        usual = options | {"seed": numeric_seed(seeds[0])}
        body = {
            "model": self.model,
            "messages" if is_chat else "prompt": request.prompt,
            "temperature": sampling.temperature,
            limit_name: sampling.max_new_tokens,
            **({"n": len(seeds)} if len(seeds) > 1 else {}),
            **{name: value for name, value in usual.items() if name in optional},
            **chosen,
            **request.chat_options,
        }

        def read(reply: Any) -> list[Completion]:
            if not (found := [one for one in completions.parse(reply)[0] if not one.broke_off]):
                raise ValueError("Every choice was aborted.")
            self._is_ollama |= reply.get("system_fingerprint") == _OLLAMA
            self._has_sglangs_fields |= "matched_stop" in reply["choices"][0]
            return found[: len(seeds)]

        route = "/chat/completions" if is_chat else "/completions"
        body = await self._upstream.with_choice_enforced(body)
        return await self._connection.request(self._connection.url.path + route, body, read)
