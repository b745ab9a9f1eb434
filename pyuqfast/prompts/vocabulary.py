"""Converts between text and tokens at the places where a token may span a join."""

import functools
import json
from bisect import bisect_left
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from pyuqfast.engine.requests import TokenSet
from pyuqfast.errors import InputError
from pyuqfast.parsing.endings import SEPARATORS, ends
from pyuqfast.prompts import quoting

CLOSING_MARKS = frozenset("\n.!?}>:。")  # an answer is complete only just after one of these

# Tokenisers treat the start of a text specially, so text is always handled after so many tokens.
_ANCHOR = 8
_LONGEST_KEPT = 256  # characters
_MOST_KEPT = 4096
BROKEN = "\ufffd"  # what part of a character's bytes decodes to
# llguidance knows SentencePiece's mark for a space only in this form.
_SPACES = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
_LIKE_METASPACE = {"type": "Sequence", "decoders": [_SPACES, {"type": "ByteFallback"}]}


def common_length(sequences: Sequence[Sequence[int]]) -> int:
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, stop: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self.stop = stop
        self._endings: dict[str, TokenSet] = {}
        self._other_endings: dict[tuple[str, int], list[tuple[list[int], bool]]] = {}
        self._starting_like: dict[int, TokenSet] = {}
        self._for_grammars: Any = None
        self._encoded: dict[str, list[int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_for_grammars": None}

    def for_grammars(self) -> Any:
        """Return llguidance's view of the tokenizer, which takes about a second to make."""
        from llguidance import LLTokenizer

        if self._for_grammars is None:
            if not (self.stop and hasattr(self._tokenizer, "backend_tokenizer")):
                raise InputError("A schema needs a fast tokenizer that has an EOS token.", "schema")
            core = self._tokenizer.backend_tokenizer
            source = json.loads(core.to_str()) | {"padding": None, "truncation": None}
            if (source["decoder"] or {}).get("type") == "Metaspace":
                source["decoder"] = _LIKE_METASPACE
            size = max(self._size, core.get_vocab_size())
            try:
                self._for_grammars = LLTokenizer(json.dumps(source), size, sorted(self.stop))
            except ValueError as error:
                message = f"No schema can be enforced with this tokenizer: {error!s:.200}."
                raise InputError(message, "schema") from None
        return self._for_grammars

    def decode(self, tokens: Sequence[int]) -> str:
        if core := quoting.core_of(self._tokenizer):
            return core.decode(list(tokens), skip_special_tokens=False)
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        """Cues, answers and the anchors of joins come again and again, so short texts are kept."""
        if len(text) > _LONGEST_KEPT:
            return quoting.encode(self._tokenizer, text)
        if (tokens := self._encoded.get(text)) is None:
            if len(self._encoded) >= _MOST_KEPT:
                self._encoded.clear()
            tokens = self._encoded[text] = quoting.encode(self._tokenizer, text)
        return tokens.copy()

    def check(self, tokens: Sequence[int]) -> None:
        if tokens and max(tokens) >= self._size:
            raise InputError(
                f"The tokenizer gave token id {max(tokens)}, which is out of range for the model's "
                f"vocabulary of {self._size:,}: check that the two belong together."
            )

    def text_after(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """Return what `tokens` add to the text of `before`."""
        anchor = list(before[-_ANCHOR:])
        return self.decode([*anchor, *tokens])[len(self.decode(anchor)) :]

    def ends_of(self, before: Sequence[int], tokens: Sequence[int]) -> list[int]:
        """Return where each token ends in the text. A character's parts all end where it does."""
        ends: list[int] = []
        length = 0
        for i, token in enumerate(tokens):
            piece = self.pieces[token] if token < self._size else ""
            done = len(ends)
            if done < i or BROKEN in piece:
                anchor = [*before[-_ANCHOR:], *tokens[max(done - _ANCHOR, 0) : done]]
                piece = self.text_after(anchor, tokens[done : i + 1])
                if piece.endswith(BROKEN) and i - done < _ANCHOR and i + 1 < len(tokens):
                    continue
            length += len(piece)
            ends += [length] * (i + 1 - done)
        return ends

    def join(self, before: Sequence[int], text: str) -> tuple[int, list[int]]:
        """Tokenise `text` together with the end of `before`, of which at least one token is kept.

        Returns how many tokens of `before` stay, and the tokens that follow those.
        """
        for keep in range(len(before), max(len(before) - _ANCHOR, 0), -1):
            anchor = self.decode(before[max(keep - _ANCHOR, 0) : keep])
            if anchor.endswith(BROKEN) and keep < len(before):
                continue
            alone = self.encode(anchor)
            dropped = self.text_after(before[:keep], before[keep:]) if keep < len(before) else ""
            joined = self.encode(anchor + dropped + text)
            if joined[: len(alone)] == alone:
                self.check(joined)
                return keep, joined[len(alone) :]
        # The join reaches into the very first token, which has nothing to be scored after.
        tokens = self.encode(text)
        self.check(tokens)
        return len(before), tokens

    def cut(self, before: Sequence[int], tokens: Sequence[int], text: str) -> tuple[int, str]:
        """Return how many of `tokens` lie inside `text`, and the text that follows those."""
        count = len(tokens)
        while count:
            covered = self.text_after(before, tokens[:count])
            if text.startswith(covered):
                return count, text[len(covered) :]
            count -= 1
            excess = len(covered) - len(text) - len(self.pieces[tokens[count]])
            while count and (excess := excess - len(self.pieces[tokens[count - 1]])) > 0:
                count -= 1  # skips most of the decoding
        return 0, text

    @functools.cached_property
    def pieces(self) -> list[str]:
        """Each token's text; empty for the rows that pad the model's vocabulary."""
        anchor = self.encode("a")[-1:]
        pairs = [[*anchor, token] for token in range(min(self._size, len(self._tokenizer)))]
        fast = getattr(self._tokenizer, "backend_tokenizer", None)
        texts = [fast.decode(p, False) for p in pairs] if fast else list(map(self.decode, pairs))
        skipped = len(self.decode(anchor))
        return [text[skipped:] for text in texts] + [""] * (self._size - len(pairs))

    @functools.cached_property
    def blank(self) -> TokenSet:
        return bytes(not piece.strip() for piece in self.pieces)

    @functools.cached_property
    def closing(self) -> TokenSet:
        return bytes(not CLOSING_MARKS.isdisjoint(piece) for piece in self.pieces)

    @functools.cached_property
    def everything(self) -> TokenSet:
        return b"\1" * self._size

    def starting_like(self, token: int) -> TokenSet:
        """Return the token with those that add punctuation to it, as ``",`` adds to ``"``."""
        if token not in self._starting_like:
            members = bytearray(self._size)
            piece = self.pieces[token]
            members[token] = 1
            for text, other in self._starting_with(piece):
                members[other] = not text[len(piece) :][:1].isalnum()
            self._starting_like[token] = bytes(members)
        return self._starting_like[token]

    def endings(self, kind: str, after: str = "") -> TokenSet:
        """Return the tokens that end an answer of this kind, when they follow it and `after`."""
        if kind + after not in self._endings:
            self._endings[kind + after] = bytes(
                token in self.stop or ends(kind, after + piece)
                for token, piece in enumerate(self.pieces)
            )
        return self._endings[kind + after]

    @functools.cached_property
    def around_numbers(self) -> list[int]:
        """The tokens that may go on a number, and those that often begin or end an answer."""
        usual = {" ", " $", " -", " (", " **", "\n", "\n\n", ")", "**"}
        endings = self.endings("number")
        pieces = self.pieces
        going_on = (t for t, piece in enumerate(pieces) if not endings[t] and piece)
        return sorted({*going_on, *self.stop, *(t for t, x in enumerate(pieces) if x in usual)})

    @functools.cached_property
    def _by_piece(self) -> list[tuple[str, int]]:
        return sorted((piece, token) for token, piece in enumerate(self.pieces))

    def _starting_with(self, text: str) -> list[tuple[str, int]]:
        """Return the pieces that begin with `text`, unless it is only part of a character."""
        if BROKEN in text:
            return []
        first = bisect_left(self._by_piece, (text,))
        last = bisect_left(self._by_piece, (text + "\U0010ffff",))
        return self._by_piece[first:last]

    def other_endings(self, kind: str, last: int) -> list[tuple[list[int], bool]]:
        """List the ways to end that `endings` leaves out, for a spelling that ends in `last`.

        Each is the tokens to put in the place of `last`, and whether they leave the ending open.
        An ending may merge into the token, as in ``}}`` or ``).``, and a separator ends a number
        only if no digit follows.
        """
        if (kind, last) not in self._other_endings:
            piece = self.pieces[last]
            separators = SEPARATORS if kind == "number" else ()
            found = [
                ([last, token], True)
                for separator in separators
                for text, token in self._starting_with(separator)
                if text == separator
            ]
            for text, token in self._starting_with(piece):
                rest = text[len(piece) :]
                if BROKEN not in rest and (rest in separators or ends(kind, rest)):
                    found.append(([token], rest in separators))
            self._other_endings[kind, last] = found
        return self._other_endings[kind, last]
