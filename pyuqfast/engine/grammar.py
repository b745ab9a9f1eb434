"""Which tokens may come next in a reply that must fit a schema. llguidance works that out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pyuqfast.errors import InputError


class ReplyForm(Protocol):
    """A form that a reply must have."""

    def grammar(self) -> str:
        """Return it as a grammar of llguidance."""

    def enforced(self) -> dict[str, Any]:
        """Return it as a JSON Schema, for a server."""


@dataclass(frozen=True)
class Grammar:
    """A server enforces the schema itself, and never calls for the `tokenizer`."""

    schema: ReplyForm
    tokenizer: Callable[[], Any]  # gives llguidance's view of it

    def start(self) -> "Guide":
        from llguidance import LLMatcher

        tokenizer = self.tokenizer()
        matcher = LLMatcher(tokenizer, self.schema.grammar(), log_level=0)
        return Guide(matcher, tokenizer.eos_token, tokenizer.vocab_size)


class Guide:
    """A place in a grammar. Paths that have written the same tokens share one, and its mask."""

    def __init__(self, matcher: Any, eos: int, size: int, forced: Sequence[int] = ()) -> None:
        self._matcher = matcher
        self._eos = eos
        self._size = size
        self._next: dict[int, Guide] = {}
        # The tokens that must come next, such as the name of a field.
        self.forced = forced or ([eos] if matcher.is_stopped() else matcher.compute_ff_tokens())
        # A bit for each token, lowest first, which is 1 if the token may come next.
        length = -(-size // 8)
        if self.forced:
            self.mask: bytes = (1 << self.forced[0]).to_bytes(length, "little")
        else:
            self.mask = matcher.compute_bitmask()[:length]
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise InputError(f"The schema cannot be enforced: {cause:.300}.", "schema")

    def allows(self, token: int) -> bool:
        return bool(self.mask[token // 8] >> token % 8 & 1)

    def after(self, token: int) -> "Guide":
        """Go past a token that it allows, and that does not end the path."""
        if token not in self._next:
            matcher = self._matcher.deep_copy()
            matcher.consume_token(token)
            self._next[token] = Guide(matcher, self._eos, self._size, self.forced[1:])
        return self._next[token]
