"""Finds out what a server is, and what it can do, before any work is sent to it."""

import contextlib
import math
import os
import re
import warnings
from dataclasses import dataclass
from typing import Any

from pyuqfast.engine.remote.connection import Connection, ReplyError
from pyuqfast.engine.remote.dialects import NEUTRAL, Dialect, Generation, LlamaCpp, Sglang, Vllm
from pyuqfast.engine.requests import Tokens
from pyuqfast.errors import SamplerError

_DIALECTS: dict[str, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}
_SAMPLE = "The answer is 1,250.75 or (B), said Zoë in 東京."
_SAMPLED_WORDS = 48
_CACHED_TOKENS = 640  # more than a block of any prefix cache
_SAME = 0.15  # nats: over the noise of bfloat16, and under what a temperature of 0.25 does


@dataclass(frozen=True)
class Served:
    dialect: Dialect
    origin: str  # where its weights came from, as far as it says
    tokenizer: str  # a name to try
    context: int | None
    vocab_size: int | None
    may_see: bool = True  # Only llama.cpp says.
    image_marker: str | None = None


async def identify(connection: Connection, model: str | None) -> Served:
    root = connection.url.path.removesuffix("/v1")

    async def get(route: str, read: Any = dict) -> Any:
        return await connection.request(root + route, None, read, min(connection.max_retries, 2))

    cards = await get("/v1/models", lambda reply: {card["id"]: card for card in reply["data"]})
    if model is None and len(cards) == 1:
        (model,) = cards
    card = cards.get(model)
    alone = next(iter(cards.values())) if len(cards) == 1 else {}
    if card is None and alone.get("owned_by") == "llamacpp":  # it answers to any name
        card = alone
    if card is None:
        has = ", ".join(map(repr, cards))[:300] or "no model"
        problem = "name one" if model is None else f"it has no {model!r}"
        raise ValueError(f"{connection.name} serves {has}: {problem}.")
    # A gateway hides its server's name, and `examine` shows whether that speaks as vLLM does.
    dialect = _DIALECTS.get(card.get("owned_by"), Vllm)(connection, card["id"])
    base = cards.get(card.get("parent"), card)
    meta = card.get("meta") or {}
    tokenizer = base.get("root") or model or ""
    context = base.get("max_model_len")
    origin = card.get("root") or card["id"]
    may_see = not isinstance(dialect, LlamaCpp)
    marker = None
    with contextlib.suppress(ReplyError, KeyError):
        if isinstance(dialect, Sglang):
            dialect.is_adapter = bool(card.get("parent"))
            info = await get("/model_info")
            tokenizer = info["tokenizer_path"]
            origin = origin if dialect.is_adapter else info["model_path"]
        elif isinstance(dialect, LlamaCpp):
            properties = await get("/props")
            context = properties["default_generation_settings"]["n_ctx"]
            may_see = bool(properties.get("modalities", {}).get("vision"))
            marker = properties.get("media_marker", "<__media__>")
            # Under `-hf` it has a name on the Hub, and its own file saves us a download.
            if os.path.isfile(file := properties.get("model_path", "")):  # noqa: PTH113
                tokenizer = file
    if isinstance(dialect, Vllm) and await _may_be_vllm_on_a_cpu(dialect):
        dialect.takes_seeds = False
        warnings.warn(
            "vLLM's CPU build crashes if it splits a seeded prompt between steps, and this server "
            "may be one. So seeds are not sent, and paths do not repeat.",
            stacklevel=1,
        )
    context = context or meta.get("n_ctx")
    return Served(dialect, origin, tokenizer, context, meta.get("n_vocab"), may_see, marker)


async def _may_be_vllm_on_a_cpu(dialect: Dialect) -> bool:
    """No route says so. But that build's cache has a size in bytes, as a GPU's seldom has."""
    for route, sign in ("/version", r"\+cpu"), ("/metrics", r'kv_cache_memory_bytes="\d'):
        with contextlib.suppress(SamplerError):
            path = dialect.root + route
            if re.search(sign, await dialect.connection.request(path, None, str, 0, parse=str)):
                return True
    return False


async def examine(served: Served, tokenizer: Any) -> None:
    """Check the tokenizer, and lower the dialect's limits to what the server really does."""
    dialect = served.dialect
    prompt = tokenizer.encode("1, 2, 3, 4,", add_special_tokens=False)
    try:
        await _check_tokenizer(served, tokenizer)
        await _find_limits(dialect, prompt)
        if not (dialect.most_named and await _lists_along_a_prompt(served, prompt)):
            dialect.most_in_a_row = 0
    except ReplyError as error:
        if error.status in (401, 403, 429) or error.status > 501:
            raise
        raise ValueError(
            f"{error} That was a request to score token ids, in {dialect.name}'s form. If the "
            "server cannot do that, sample from it with --sampler-url, or score its replies with "
            "--no-model."
        ) from None


async def _check_tokenizer(served: Served, tokenizer: Any) -> None:
    spread = range(0, len(tokenizer), max(len(tokenizer) // _SAMPLED_WORDS, 1))
    words = (tokenizer.decode([token]).strip() for token in spread)
    text = " ".join([_SAMPLE, *(word for word in words if word.isascii() and word.isalpha())])
    text += tokenizer.eos_token or ""
    ours = tokenizer.encode(text, add_special_tokens=False)
    if (theirs := await served.dialect.tokenize(text)) != ours:
        at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
        raise ValueError(
            f"The tokenizer {tokenizer.name_or_path!r} is not the server's: it makes "
            f"{ours[at : at + 3]} of {tokenizer.decode(ours[at : at + 3])!r}, and the server makes "
            f"{theirs[at : at + 3]}. Give the tokenizer of {served.origin!r}."
        )


async def _find_limits(dialect: Dialect, prompt: Tokens) -> None:
    async def listed(**how: Any) -> dict[int, float]:
        (found,) = await dialect.attempt([prompt], Generation(**how))
        return found.listings[0].logprobs

    while True:
        try:
            top = await listed(top=dialect.most_top)
            break
        except ReplyError as error:
            if not error.is_refusal or dialect.most_top == 1:
                raise
            dialect.most_top //= 2
    # Another client's request can spoil a list, and then nothing is assumed.
    cold = await listed(top=min(dialect.most_top, 5), options=NEUTRAL | {"temperature": 0.25})
    shared = cold.keys() & top.keys()
    dialect.ignores_temperature = len(shared) > 1 and all(
        abs(cold[token] - top[token]) < _SAME for token in shared
    )
    if dialect.most_named:
        named = list(dict.fromkeys(prompt))
        top = {}
        with contextlib.suppress(ReplyError):
            top = await listed(named=named)
        dialect.most_named *= top.keys() >= set(named)  # an old server ignores the field


async def _lists_along_a_prompt(served: Served, words: Tokens) -> bool:
    """Whether `listings_along` agrees with a plain request, also once the prompt is cached."""
    dialect = served.dialect
    dialect.most_in_a_row = min(dialect.most_in_a_row, dialect.most_named)
    if isinstance(dialect, Vllm):  # whose one option bounds both
        dialect.most_in_a_row = min(dialect.most_in_a_row, dialect.most_top)
    length = min(_CACHED_TOKENS, (served.context or _CACHED_TOKENS) - 2)
    long = [words[i % len(words)] for i in range(length)]
    with contextlib.suppress(SamplerError):
        for prompt in words, long, long:
            first = len(prompt) // 2
            rows = [[token] for token in prompt[first:]]
            listings = await dialect.attempt_along(prompt, rows, 1)
            if not listings or not listings[-1].logprobs:
                return False
            along = listings[0]
        (plain,) = await dialect.attempt([long[:first]], Generation(named=rows[0]))
        found, expected = (
            x.logprobs.get(long[first], -math.inf) for x in (along, plain.listings[0])
        )
        return abs(found - expected) < _SAME
    return False
