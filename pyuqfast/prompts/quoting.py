"""Keeps a control token that a user's text quotes, such as ``<|im_end|>``, from being obeyed.

A break is put inside each such quote before the text goes into a template. The tokenizer then gets
the text on each side of a break apart, so the tokens spell the same text and none is special.
"""

import re
from typing import Any

BREAK = "\ufdd0"  # Unicode keeps this code for a program's own use
_OPENING = re.compile(r"\W+(?=\w)|.", re.S)  # most tokenizers split a text there anyway
_ANCHOR = "\n"  # before a piece, so that it is not tokenised as the start of a text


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


def encode(tokenizer: Any, text: str, *, add_bos: bool = False) -> list[int]:
    """Tokenise a text that may have breaks. With `add_bos`, the tokenizer adds its own tokens."""

    def plain(piece: str) -> list[int]:
        return tokenizer.encode(piece, add_special_tokens=False, verbose=False)

    first, *others = text.split(BREAK)
    tokens = tokenizer.encode(first, add_special_tokens=add_bos, verbose=False)
    eos = tokenizer.eos_token
    if add_bos and tokens[-1:] == [tokenizer.eos_token_id] and not first.endswith(eos):
        tokens.pop()  # added by a tokenizer that was set up for training

    anchor = plain(_ANCHOR) if others else []
    for piece in others:
        anchored = plain(_ANCHOR + piece)
        tokens += anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else plain(piece)
    return tokens
