"""What a server has said of the distributions along one job's tokens, and what follows from it."""

import functools
import itertools
import math
from collections.abc import Iterator

from pyuqfast.engine.remote.dialects import Listing
from pyuqfast.engine.requests import Tokens, TokenSet


@functools.lru_cache(32)
def _size(tokens: TokenSet) -> int:
    return tokens.count(1)


@functools.lru_cache(32)
def smaller_side(tokens: TokenSet) -> list[int]:
    """The members or the other tokens, whichever are fewer."""
    side = 2 * _size(tokens) <= len(tokens)
    return [token for token, is_member in enumerate(tokens) if is_member == side]


class Node:
    """The distribution of the token after some sequence."""

    __slots__ = ("ceiling", "children", "logprobs", "top_tries", "unlisted")

    def __init__(self) -> None:
        self.children: dict[int, Node] = {}
        self.logprobs: dict[int, float] = {}
        self.ceiling = 0.0  # of any other token's log-probability
        self.unlisted = 1.0  # the other tokens' probability
        self.top_tries = 0  # how often its likeliest tokens were asked for

    def walk(self, tokens: Tokens) -> list["Node"]:
        """Return this node, and the one after each token."""
        nodes = [self]
        for token in tokens:
            children = nodes[-1].children
            nodes.append(children.get(token) or children.setdefault(token, Node()))
        return nodes

    def learn(self, listing: Listing) -> None:
        self.logprobs = listing.logprobs | self.logprobs
        self.ceiling = min(self.ceiling, listing.ceiling)
        # The server rounds to float32, so a sum of exactly 1 proves no token impossible.
        self.unlisted = max(1 - sum(map(math.exp, self.logprobs.values())), 1e-7)

    def pick(self, token: int) -> tuple[float, float]:
        """Bounds of the token's log-probability."""
        if (logprob := self.logprobs.get(token)) is not None:
            return logprob, logprob
        return -math.inf, min(self.ceiling, math.log(self.unlisted))

    def mass(self, tokens: TokenSet) -> tuple[float, float]:
        """Bounds of the log-probability that the next token is one of these."""
        listed = [(tokens[t], x) for t, x in self.logprobs.items() if t < len(tokens)]
        inside = [math.exp(logprob) for is_member, logprob in listed if is_member]
        low = math.fsum(inside)
        unlisted = self.unlisted
        most = math.exp(self.ceiling)
        members = _size(tokens)
        high = low + min(unlisted, (members - len(inside)) * most)
        others = len(tokens) - members - (len(listed) - len(inside))
        low = min(low + max(unlisted - others * most, 0), high)
        return _log(low), _log(high)

    def missing(self, tokens: TokenSet) -> Iterator[int]:
        """Yield the tokens that would make `mass` exact. Common tokens have the lowest ids."""
        return itertools.filterfalse(self.logprobs.__contains__, smaller_side(tokens))


def _log(probability: float) -> float:
    return min(math.log(probability), 0.0) if probability > 0 else -math.inf
