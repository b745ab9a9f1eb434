"""Draws paths from an OpenAI-compatible server. Needs the `openai` extra."""

import os
import random
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from pyuqfast import _checks
from pyuqfast.errors import InputError, SamplerError
from pyuqfast.requests import Completion, CompletionRequest

API_KEY_VARIABLE = "PYUQFAST_SAMPLER_API_KEY"


class OpenAISampler:
    """Samples for a `Scorer`, which still scores with its own model.

    A chat goes to ``/chat/completions`` as messages, and any other prompt to ``/completions``.

    Args:
        base_url: Such as ``http://127.0.0.1:8000/v1``.
        model: The server's name for the model.
        api_key: By default ``$PYUQFAST_SAMPLER_API_KEY``. ``$OPENAI_API_KEY`` is never sent.
        timeout: For one request, in seconds.
        max_retries: After a time-out, a lost connection, a 429 or a 5xx, with growing pauses.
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
        _checks.installed("openai", "openai")
        parts = urlsplit(base_url if isinstance(base_url, str) else "")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("The sampler's URL must be like http://127.0.0.1:8000/v1.")
        if not isinstance(model, str) or not model:
            raise ValueError("Give the name that the sampler's server has for its model.")
        if not _checks.real_number("timeout", timeout) > 0:
            raise ValueError(f"timeout must be positive, and it is {timeout}.")
        self.model, self._host = model, parts.netloc.rpartition("@")[2]
        self._concurrency = _checks.whole_number("concurrency", concurrency, 1)
        self._options: dict[str, Any] = {"base_url": base_url, "api_key": api_key}
        self._options["timeout"] = timeout
        self._options["max_retries"] = _checks.whole_number("max_retries", max_retries, 0)
        self._takes_n = True  # until the server shows otherwise
        self._sessions: dict[int, tuple[Any, ThreadPoolExecutor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    def _session(self) -> tuple[Any, ThreadPoolExecutor]:
        """One for each process, since neither sockets nor threads survive a fork."""
        if os.getpid() not in self._sessions:
            import openai

            key = self._options["api_key"] or os.environ.get(API_KEY_VARIABLE) or "none"
            options: dict[str, Any] = self._options | {"api_key": key}
            client = openai.OpenAI(**options)
            self._sessions.setdefault(os.getpid(), (client, ThreadPoolExecutor(self._concurrency)))
        return self._sessions[os.getpid()]

    def __call__(
        self, request: CompletionRequest, seeds: Sequence[str], dropped: threading.Event
    ) -> list[Future[list[Completion]]]:
        """For the executor: ask for a path for each seed. If fewer come, it asks for the rest."""
        count, pool = len(seeds) if self._takes_n else 1, self._session()[1]
        # A path's seed is the same however many tries it takes to get that path.
        numbers = [hash(random.Random(seed).getstate()[1]) % 2**31 for seed in seeds[::count]]
        return [pool.submit(self._request, request, count, seed, dropped) for seed in numbers]

    def _request(
        self, request: CompletionRequest, count: int, seed: int, dropped: threading.Event
    ) -> list[Completion]:
        import openai

        prompt, sampling = request.prompt, request.sampling
        if dropped.is_set():
            return []
        options: dict[str, Any] = {"model": self.model, "seed": seed, "top_p": sampling.top_p}
        options |= {"temperature": sampling.temperature, "max_tokens": sampling.max_new_tokens}
        options |= {"n": count} if count > 1 else {}
        client, where = self._session()[0], f"The sampler at {self._host}"
        try:
            if isinstance(prompt, str):
                # The client deprecates its method for this route, which other servers keep.
                body = options | {"prompt": prompt}
                choices = client.post(
                    "/completions", body=body, cast_to=openai.types.Completion
                ).choices
            else:
                choices = client.chat.completions.create(messages=prompt, **options).choices
            replies = [Completion(_text(c), c.finish_reason == "length") for c in choices]
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if count == 1:
                raise InputError(f"{where} refused the prompt: {error.message[:300]}") from None
            replies = self._request(request, 1, seed, dropped)  # it may be `n` alone
        except openai.OpenAIError as error:
            raise SamplerError(f"{where} failed: {str(error)[:300]}") from error
        except (AttributeError, TypeError, ValueError):
            replies = []
        if dropped.is_set():
            return []
        if not replies:
            raise SamplerError(f"{where} sent no completion: check that its URL ends in /v1.")
        self._takes_n = self._takes_n and len(replies) >= count
        return replies[:count]


def _text(choice: Any) -> str:
    message = getattr(choice, "message", None)
    if message is None:
        return choice.text + ""
    # Some servers hand over the thinking apart from the reply.
    thought = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    return (f"<think>\n{thought}\n</think>\n\n" if thought else "") + (message.content or "")
