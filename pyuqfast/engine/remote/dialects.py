"""How vLLM, SGLang and llama.cpp take token ids, and give back tokens and log-probabilities."""

import asyncio
import base64
import functools
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pyuqfast.engine.remote.connection import Connection, ReplyError, with_cause
from pyuqfast.engine.remote.eyes import attached_to
from pyuqfast.engine.requests import Tokens
from pyuqfast.errors import InputError
from pyuqfast.options import Draws

_T = TypeVar("_T")

_NO_VALUE = -9999.0  # how vLLM writes -inf, and pads a list
# These are the ends of OpenAI's range for a logit bias.
_BARRED = -100
_FORCED = 100
_VLLMS_TOKEN_ROUTE = "/inference/v1/generate"
# Servers would fill these in from their own defaults, or from the model's generation config.
NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


def options_of(sampling: Draws) -> dict[str, Any]:
    """Return every option that shapes a draw, as vLLM and SGLang name it."""
    return NEUTRAL | {name: x for name, x in sampling.distribution().items() if x is not None}


class Listing(NamedTuple):
    """Some tokens' log-probabilities at one place."""

    logprobs: dict[int, float]
    ceiling: float = 0.0  # no other token has a higher one


class Continuation(NamedTuple):
    tokens: list[int]
    listings: list[Listing]  # one for each token, or none


@dataclass(frozen=True)
class Generation:
    """At each place it lists the tokens that are `named`, or else the `top` likeliest."""

    limit: int = 1
    options: dict[str, Any] = field(default_factory=NEUTRAL.copy)
    seed: int | None = None
    stop: Tokens = ()
    stop_texts: Sequence[str] = ()
    barred: Tokens = ()
    top: int = 0
    named: Tokens = ()
    schema: dict[str, Any] | None = None  # for the server's own structured output


def _listing(pairs: Iterable[tuple[int, float | None]], top: int) -> Listing:
    """The pairs are the `top` likeliest tokens, and perhaps the one that was drawn."""
    logprobs = {int(token): _NO_VALUE if value is None else float(value) for token, value in pairs}
    ranked = sorted(value for value in logprobs.values() if value > _NO_VALUE)
    if any(not value < 1e-3 for value in logprobs.values()):
        raise ValueError("These are not log-probabilities.")
    if top and len(ranked) < top:  # a short list is not the top, and its padding means nothing
        return Listing({token: value for token, value in logprobs.items() if value > _NO_VALUE})
    return Listing(logprobs, ranked[-top] if top else 0.0)


def _checked(tokens: Any, listings: list[Listing], how: Generation) -> Continuation:
    if not tokens or ((how.top or how.named) and len(listings) != len(tokens)):
        raise ValueError("Tokens or log-probabilities are missing.")
    return Continuation([int(token) for token in tokens], listings)


class Dialect(ABC):
    """The attributes that begin with "most" are upper limits, which `examine` lowers."""

    name: str
    most_top: int  # likeliest tokens in a listing
    most_named: int  # tokens that a request may name
    most_prompts = 64  # in a request
    most_in_a_row = 0  # tokens that `listings_along` may name at one place
    takes_seeds = True
    reads_prompts = True  # whether it gives the log-probabilities of given tokens
    ignores_temperature = False  # whether its listings are at temperature 1, whatever sampled

    def __init__(self, connection: Connection, model: str) -> None:
        self.connection = connection
        self.model = model
        self.root = connection.url.path.removesuffix("/v1")

    def most_named_after(self, prompt: Tokens) -> int:
        return self.most_named

    async def generate(self, prompts: Sequence[Tokens], how: Generation) -> list[Continuation]:
        attempt = self._attempt_with_images if attached_to(prompts[0]) else self.attempt
        return await self._with_cause(functools.partial(attempt, prompts, how))

    async def _attempt_with_images(
        self, prompts: Sequence[Tokens], how: Generation
    ) -> list[Continuation]:
        """A request with images takes one prompt."""
        found = await asyncio.gather(*(self._with_images(prompt, how) for prompt in prompts))
        return [continuation for (continuation,) in found]

    async def _with_images(self, prompt: Tokens, how: Generation) -> list[Continuation]:
        return await self.attempt([prompt], how)

    async def prompt_logprobs(self, prompt: Tokens, count: int) -> list[float]:
        """Return the log-probabilities of the prompt's last `count` tokens."""
        if attached_to(prompt):
            raise InputError("A server cannot score a whole text after images.", "measures")
        return await self._with_cause(functools.partial(self._prompt_logprobs, prompt, count))

    async def listings_along(
        self, prompt: Tokens, rows: Sequence[Tokens], top: int
    ) -> list[Listing] | None:
        """List the tokens that `rows` name at each of the prompt's last places, in one request.

        With `top`, the likeliest tokens after the prompt follow. None means that the server has
        left the rows out.
        """
        return await self._with_cause(functools.partial(self.attempt_along, prompt, rows, top))

    async def attempt_along(
        self, prompt: Tokens, rows: Sequence[Tokens], top: int
    ) -> list[Listing] | None:
        return None

    async def _with_cause(self, attempt: Callable[[], Any]) -> Any:
        return await with_cause(attempt, lambda: self.attempt([[0]], Generation()))

    async def _post(self, route: str, body: dict[str, Any], read: Callable[[Any], _T]) -> _T:
        return await self.connection.request(self.root + route, body, read)

    @abstractmethod
    async def attempt(self, prompts: Sequence[Tokens], how: Generation) -> list[Continuation]:
        """Every option that shapes the distribution is sent, since servers have their defaults."""

    async def _prompt_logprobs(self, prompt: Tokens, count: int) -> list[float]:
        raise InputError(f"{self.name} does not score given tokens.")

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        return await self._post("/tokenize", body, lambda reply: reply["tokens"])


class Vllm(Dialect):
    name = "vLLM"
    most_top = 20
    most_named = 128
    most_in_a_row = 20
    _takes_images = False  # until it has shown that it does

    async def attempt(self, prompts: Sequence[Tokens], how: Generation) -> list[Continuation]:
        body: dict[str, Any] = {
            "model": self.model,
            "prompt": prompts[0] if len(prompts) == 1 else prompts,
            "max_tokens": how.limit,
            **how.options,
            "seed": how.seed,
            "stop": how.stop_texts,
            "stop_token_ids": how.stop,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        if how.barred:
            body |= {"logit_bias": dict.fromkeys(how.barred, _BARRED)}
        if how.top:
            body |= {"logprobs": how.top}
        if how.named:
            body |= {"logprobs": 1, "logprob_token_ids": how.named}
        if how.schema is not None:
            body |= {"structured_outputs": {"json": how.schema}}

        def one(choice: Any) -> Continuation:
            if choice["finish_reason"] not in ("stop", "length"):
                raise ValueError("It was aborted.")
            places = choice["logprobs"]["top_logprobs"] if "logprobs" in body else ()
            listings = [
                _listing(((int(k.removeprefix("token_id:")), v) for k, v in x.items()), how.top)
                for x in places
            ]
            return _checked(choice["token_ids"], listings, how)

        def read(reply: Any) -> list[Continuation]:
            by_index = {choice["index"]: choice for choice in reply["choices"]}
            return [one(by_index[i]) for i in range(len(prompts))]

        return await self._post("/v1/completions", body, read)

    def most_named_after(self, prompt: Tokens) -> int:
        """The route for images holds named tokens to the limit of a top list."""
        return min(self.most_named, self.most_top) if attached_to(prompt) else self.most_named

    async def _with_images(self, prompt: Tokens, how: Generation) -> list[Continuation]:
        """Only this route takes images beside token ids."""
        images = attached_to(prompt)
        assert images
        sampling: dict[str, Any] = {"max_tokens": how.limit, **how.options, "seed": how.seed}
        sampling |= {"stop": how.stop_texts, "stop_token_ids": how.stop}
        if how.barred:
            sampling |= {"logit_bias": dict.fromkeys(how.barred, _BARRED)}
        if how.top:
            sampling |= {"logprobs": how.top}
        if how.named:
            sampling |= {"logprobs": len(how.named), "logprob_token_ids": how.named}
        if how.schema is not None:
            sampling |= {"structured_outputs": {"json": how.schema}}

        def pair(listed: Any) -> tuple[int, float]:
            token = listed.get("token_id", listed.get("token"))
            return int(str(token).removeprefix("token_id:")), listed["logprob"]

        def read(reply: Any) -> list[Continuation]:
            (choice,) = reply["choices"]
            places = choice["logprobs"]["content"] if "logprobs" in sampling else ()
            listings = [_listing(map(pair, [x, *x["top_logprobs"]]), how.top) for x in places]
            return [_checked(choice["token_ids"], listings, how)]

        body = {"model": self.model, "token_ids": prompt, "sampling_params": sampling}
        body["content_parts"] = [{"type": "image_url", "url": url} for url in images.urls]
        if not self._takes_images:
            await self._check_that_it_takes_images(body)
        return await self._post(_VLLMS_TOKEN_ROUTE, body, read)

    async def _check_that_it_takes_images(self, body: dict[str, Any]) -> None:
        """An old server ignores images in silence. Such a one does not refuse a damaged image."""
        damaged = [{"type": "image_url", "url": "data:image/png;base64,AAAA"}]
        trial = body | {"sampling_params": {"max_tokens": 1}, "content_parts": damaged}
        try:
            await self.connection.request(self.root + _VLLMS_TOKEN_ROUTE, trial, dict, 0)
        except ReplyError as error:
            self._takes_images = error.status not in (403, 404, 405)
        if not self._takes_images:
            raise InputError(
                f"{self.connection.name} takes no images beside token ids, so it cannot score with "
                f"them. That needs {_VLLMS_TOKEN_ROUTE}: start vLLM 0.32 or newer with "
                "--enable-scale-out.",
                "images",
            )

    async def _prompt_logprobs(self, prompt: Tokens, count: int) -> list[float]:
        def read(reply: Any) -> list[float]:
            places = reply["choices"][0]["prompt_logprobs"]
            return [places[i][str(prompt[i])]["logprob"] for i in range(-count, 0)]

        body = {"model": self.model, "prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}
        return await self._post("/v1/completions", body, read)

    async def attempt_along(
        self, prompt: Tokens, rows: Sequence[Tokens], top: int
    ) -> list[Listing] | None:
        """Only this route takes rows. They need ``--enable-scale-out`` and the V2 model runner."""
        sampling: dict[str, Any] = {"max_tokens": 1, **NEUTRAL, "detokenize": False}
        sampling |= {
            "logprobs": top or None,
            "prompt_logprob_token_ids": rows,
            "prompt_logprob_start": len(prompt) - len(rows) - 1,
            "skip_reading_prefix_cache": False,
        }

        def read(reply: Any) -> list[Listing] | None:
            # Older versions drop the rows where their prefix cache reaches past the first.
            if not reply.get("prompt_token_id_logprobs"):
                return None
            scores = np.load(io.BytesIO(base64.b64decode(reply["prompt_token_id_logprobs"])))
            if len(scores) != len(rows):
                return None
            floored = np.maximum(scores, _NO_VALUE).tolist()
            pairs = (zip(row, own, strict=False) for row, own in zip(rows, floored, strict=True))
            listings = [_listing(own, 0) for own in pairs]
            if top:
                (place,) = reply["choices"][0]["logprobs"]["content"]
                listed = [place, *place["top_logprobs"]]
                listings.append(_listing(((x["token_id"], x["logprob"]) for x in listed), top))
            return listings

        body = {"model": self.model, "token_ids": prompt, "sampling_params": sampling}
        return await self._post(_VLLMS_TOKEN_ROUTE, body, read)

    async def tokenize(self, text: str) -> list[int]:
        try:
            return await super().tokenize(text)
        except ReplyError:  # a gateway may pass on only what is under /v1
            body = {"model": self.model, "prompt": text, "add_special_tokens": False}
            body |= {"max_tokens": 1, "return_token_ids": True}
            return await self._post(
                "/v1/completions", body, lambda reply: [*reply["choices"][0]["prompt_token_ids"]]
            )


class Sglang(Dialect):
    name = "SGLang"
    most_top = 64
    most_named = 4096
    most_in_a_row = 4096
    is_adapter = False  # whether the model is a LoRA adapter, which /generate takes apart

    async def _generate(self, body: dict[str, Any], read: Callable[[Any], _T]) -> _T:
        if self.is_adapter:
            body = body | {"lora_path": self.model}
        return await self._post("/generate", body, read)

    async def attempt(self, prompts: Sequence[Tokens], how: Generation) -> list[Continuation]:
        sampling: dict[str, Any] = {
            "max_new_tokens": how.limit,
            **how.options,
            "sampling_seed": how.seed,
            "stop": how.stop_texts or None,
            "stop_token_ids": how.stop or None,
        }
        if how.barred:
            sampling |= {"logit_bias": dict.fromkeys(how.barred, _BARRED)}
        if how.schema is not None:
            sampling |= {"json_schema": json.dumps(how.schema)}
        body: dict[str, Any] = {
            "input_ids": prompts[0] if len(prompts) == 1 else prompts,
            "sampling_params": sampling,
            "return_logprob": bool(how.top or how.named),
            "top_logprobs_num": how.top,
            "token_ids_logprob": how.named or None,
        }
        if images := attached_to(prompts[0]):
            body["image_data"] = images.urls
        key = "output_token_ids_logprobs" if how.named else "output_top_logprobs"

        def one(output: Any) -> Continuation:
            meta = output["meta_info"]
            listings = []
            if meta["finish_reason"]["type"] not in ("stop", "length"):
                raise ValueError("It was aborted.")
            if body["return_logprob"]:
                for own, others in zip(meta["output_token_logprobs"], meta[key], strict=True):
                    listings.append(_listing(((x[1], x[0]) for x in [own, *others]), how.top))
            return _checked(output["output_ids"][-meta["completion_tokens"] :], listings, how)

        def read(reply: Any) -> list[Continuation]:
            outputs = reply if isinstance(reply, list) else [reply]
            return [one(outputs[i]) for i in range(len(prompts))]

        return await self._generate(body, read)

    async def _prompt_logprobs(self, prompt: Tokens, count: int) -> list[float]:
        body: dict[str, Any] = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}
        # The first position that it is asked for comes back with no value.
        body |= {"return_logprob": True, "logprob_start_len": len(prompt) - count - 1}

        def read(reply: Any) -> list[float]:
            places = reply["meta_info"]["input_token_logprobs"]
            return [float(places[i][0]) for i in range(-count, 0)]

        return await self._generate(body, read)

    async def attempt_along(
        self, prompt: Tokens, rows: Sequence[Tokens], top: int
    ) -> list[Listing] | None:
        # It writes no token beside rows, so the likeliest are read at one more place of the prompt.
        spare = [prompt[-1]] if top else []
        body = {
            "input_ids": [*prompt, *spare],
            "sampling_params": {"max_new_tokens": 0, **NEUTRAL},
            "return_logprob": True,
            "logprob_start_len": len(prompt) - len(rows) - 1,
            "token_ids_logprob_rows": [*rows, spare] if top else rows,
            "top_logprobs_num": top,
        }

        def read(reply: Any) -> list[Listing] | None:
            meta = reply["meta_info"]
            # The first place that it is asked for comes back with no value.
            places = (meta.get("input_token_ids_logprobs") or [None])[1:]
            if len(places) != len(rows) + len(spare):
                return None
            listings = [_listing(((x[1], x[0]) for x in own), 0) for own in places[: len(rows)]]
            if top:
                listings.append(
                    _listing(((x[1], x[0]) for x in meta["input_top_logprobs"][-1]), top)
                )
            return listings

        return await self._generate(body, read)


def llama_options(options: dict[str, Any], limit: int) -> dict[str, Any]:
    """Rename options for llama.cpp and Ollama, and let the penalties see a whole path."""
    own = options | {"top_k": max(options["top_k"], 0), "repeat_last_n": limit}
    own["repeat_penalty"] = own.pop("repetition_penalty")
    return own


class LlamaCpp(Dialect):
    name = "llama.cpp"
    most_top = 512
    most_named = 0
    most_prompts = 1
    reads_prompts = False

    async def attempt(self, prompts: Sequence[Tokens], how: Generation) -> list[Continuation]:
        return await asyncio.gather(*(self._one(prompt, how) for prompt in prompts))

    async def _one(self, prompt: Tokens, how: Generation) -> Continuation:
        bias = dict.fromkeys(how.barred, _BARRED)
        found = await self._completion(prompt, how, bias)
        if how.top and how.limit == 1 and not found.listings:
            # It lists nothing beside a token that is part of a character. A bias leaves the list
            # as it is, so draw a whole one.
            bias = {(await self.tokenize("a"))[-1]: _FORCED}
            other = await self._completion(
                prompt, replace(how, options=NEUTRAL | {"temperature": 0}), bias
            )
            return found._replace(listings=other.listings)
        return found

    async def _completion(self, prompt: Tokens, how: Generation, bias: Any) -> Continuation:
        body = {
            "model": self.model,
            "prompt": prompt,
            "n_predict": how.limit,
            # By default it cuts the tail by top_p before it applies the temperature.
            "samplers": ["penalties", "top_k", "temperature", "top_p"],
            **llama_options(how.options, how.limit),
            "seed": -1 if how.seed is None else how.seed,
            "stop": how.stop_texts,
            "logit_bias": list(bias.items()),
            "n_probs": how.top,
            "cache_prompt": True,
            "return_tokens": True,
        }
        if how.schema is not None:
            body |= {"json_schema": how.schema}
        if images := attached_to(prompt):  # It takes those only beside text.
            encoded = [url.partition(",")[2] for url in images.urls]
            body["prompt"] = {"prompt_string": images.text_of(prompt), "multimodal_data": encoded}

        def read(reply: Any) -> Continuation:
            tokens = reply["tokens"]
            places = reply.get("completion_probabilities") or ()
            if reply.get("truncated") and len(tokens) < how.limit:
                raise ValueError("Its context ran out.")
            if [place["id"] for place in places] != tokens[: len(places)]:
                places = ()  # some are left out, and nothing says which
            listings = []
            for place in places:
                listed = [(one["id"], one["logprob"]) for one in [place, *place["top_logprobs"]]]
                # A draft model's token comes with no list, and with 0.0 in place of its value.
                listings.append(_listing(listed, how.top) if place["top_logprobs"] else Listing({}))
            return _checked(tokens, listings, Generation())

        return await self._post("/completion", body, read)

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "content": text}
        return await self._post("/tokenize", body, lambda reply: reply["tokens"])
