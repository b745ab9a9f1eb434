"""Keeps a control token that a user's text quotes, such as ``<|im_end|>``, from being obeyed.

A break is put inside each such quote before the text goes into a template. The tokenizer then gets
the text on each side of a break apart, so the tokens spell the same text and none is special.
"""

import functools
import re
from typing import Any

BREAK = "\ufdd0"  # Unicode keeps this code for a program's own use
_OPENING = re.compile(r"\W+(?=\w)|.", re.S)  # most tokenizers split a text there anyway
_ANCHOR = "\n"  # before a piece, so that it is not tokenised as the start of a text
_METHODS = "encode", "_encode_plus", "decode", "_decode"


class Quoter:
    def __init__(self, tokenizer: Any) -> None:
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        special = {token.content for token in added if token.special and len(token.content) > 1}
        longest_first = sorted(special, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def quoted(self, text: str) -> str:
        return self._special.sub(_broken, text)


def _broken(token: re.Match[str]) -> str:
    opening = _OPENING.match(token[0])
    assert opening
    return token[0][: opening.end()] + BREAK + token[0][opening.end() :]


def core_of(tokenizer: Any) -> Any:
    """Return the tokenizer's Rust core, if calling that gives what the tokenizer itself would.

    For a few tokens, transformers' own handling of its options takes longer than the work.
    """
    if not _has_stock_methods(type(tokenizer)):  # type: ignore[arg-type]
        return None
    core = tokenizer.backend_tokenizer
    has_options = (
        core.truncation or core.padding or core.encode_special_tokens
    )  # of an earlier call
    return None if has_options or tokenizer.split_special_tokens else core


@functools.cache
def _has_stock_methods(kind: type) -> bool:
    stock = next((base for base in kind.__mro__ if base.__name__ == "TokenizersBackend"), None)
    return bool(stock) and all(getattr(kind, x, None) is getattr(stock, x, None) for x in _METHODS)


def _tokens(tokenizer: Any, text: str, *, add_special_tokens: bool) -> list[int]:
    if core := core_of(tokenizer):
        return core.encode(text, add_special_tokens=add_special_tokens).ids
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def encode(tokenizer: Any, text: str, *, add_bos: bool = False) -> list[int]:
    """Tokenise a text that may have breaks. With `add_bos`, the tokenizer adds its own tokens."""

    def plain(piece: str) -> list[int]:
        return _tokens(tokenizer, piece, add_special_tokens=False)

    first, *others = text.split(BREAK)
    tokens = _tokens(tokenizer, first, add_special_tokens=add_bos)
    if (
        add_bos
        and tokens[-1:] == [tokenizer.eos_token_id]
        and not first.endswith(tokenizer.eos_token)
    ):
        tokens.pop()  # added by a tokenizer that was set up for training

    anchor = plain(_ANCHOR) if others else []
    for piece in others:
        anchored = plain(_ANCHOR + piece)
        tokens += anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else plain(piece)
    return tokens
