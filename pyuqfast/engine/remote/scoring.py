"""Answers a `ScoreRequest` with as few requests to the server as its tolerances allow."""

import heapq
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pyuqfast.engine.remote.dialects import Dialect, Generation, Listing
from pyuqfast.engine.remote.eyes import attached_to
from pyuqfast.engine.remote.knowledge import Node, smaller_side
from pyuqfast.engine.remote.waiting import Waiting, gathered
from pyuqfast.engine.requests import Bounds, Query, ScoreRequest, TokenStatsRequest
from pyuqfast.engine.requests import TokenReading as Reading
from pyuqfast.errors import InputError, SamplerError

# A set of tokens may take many requests to list. It is listed while it leaves this much probability
# open, or, if it takes only a few, this share of the query's own.
_WORTH_MANY_REQUESTS = 2e-4
_WORTH_A_FEW_REQUESTS = 2e-3
_A_FEW_REQUESTS = 16
_TOP_TRIES = 2


@dataclass
class _Wanted:
    """What to ask of the next token after `prompt`: some named tokens, or the likeliest."""

    prompt: list[int]
    tokens: dict[int, None] = field(default_factory=dict)
    top: bool = False
    above: Sequence[
        Node
    ] = ()  # the places of the prompt's last tokens, from the end of the path on


class _Asked:
    def __init__(self, prompt: list[int], tip: Node, query: Query) -> None:
        self._prompt = prompt
        self._query = query
        self._nodes = tip.walk(query.tokens)

    def _steps(self) -> list[tuple[float, float]]:
        tokens, then, *_ = self._query
        steps = [node.pick(token) for node, token in zip(self._nodes, tokens, strict=False)]
        return steps if then is None else [*steps, self._nodes[-1].mass(then)]

    def bounds(self) -> float | Bounds:
        low, high = map(sum, zip(*self._steps(), strict=True))
        return low if low == high else Bounds(low, high)

    def want(self, wanted: dict[Node, _Wanted], dialect: Dialect, reach: int | None) -> bool:
        """Add its first `reach` open steps, and return whether it has any worth asking for."""
        tokens, then, tolerance, relative = self._query
        steps = self._steps()
        least = math.exp(sum(low for low, _ in steps))
        most = math.exp(sum(high for _, high in steps))
        gap = most - least
        if (tolerance or relative) and gap <= max(tolerance, relative * most):
            return False
        is_open = False
        most_named = dialect.most_named_after(self._prompt)
        unknown = (i for i, (low, high) in enumerate(steps) if low < high)
        for i in itertools.islice(unknown, reach if tolerance else None):
            node = self._nodes[i]
            named = []
            may_list = node.top_tries < _TOP_TRIES and node.ceiling == 0
            if not most_named:
                top = node.top_tries < (_TOP_TRIES if may_list else 1)
            elif i < len(tokens):
                top = False
                named = [tokens[i]]
            else:
                assert then is not None
                requests = len(smaller_side(then)) / most_named
                top = may_list and requests > 1
                worth = _WORTH_MANY_REQUESTS
                if requests <= _A_FEW_REQUESTS:
                    worth = min(worth, _WORTH_A_FEW_REQUESTS * most)
                is_last = all(low == high for low, high in steps[:i])
                if requests <= 1 or (not top and is_last and gap > worth):
                    count = max(most_named, 2 * len(node.logprobs))
                    named = list(itertools.islice(node.missing(then), count))
            if top or named:
                one = wanted.setdefault(
                    node, _Wanted([*self._prompt, *tokens[:i]], above=self._nodes[:i])
                )
                one.top |= top
                one.tokens |= dict.fromkeys(named)
                is_open = True
        return is_open


def score(
    dialect: Dialect, root: Node, request: ScoreRequest
) -> Waiting[list[list[float | Bounds]]]:
    prefix = root.walk(request.prefix)[-1]
    rows = []
    for stem, queries in zip(request.stems, request.queries, strict=True):
        prompt = [*request.prefix, *stem]
        tip = prefix.walk(stem)[-1]
        rows.append([_Asked(prompt, tip, query) for query in queries])
    left = list(itertools.chain(*rows))
    has_images = attached_to(request.prefix) is not None  # whose tokens only the server can count
    for turn in itertools.count():
        # An unlikely query is mostly settled by its first steps, and a long one must not crawl.
        reach: int | None = 2 ** max(turn - 2, 0)
        lists_along = dialect.most_in_a_row and not has_images
        if lists_along and turn > 0:  # where all of a query's steps cost one request
            reach = None
        wanted: dict[Node, _Wanted] = {}
        left = [asked for asked in left if asked.want(wanted, dialect, reach)]
        if not wanted:
            break
        if lists_along:
            yield from _fetch_along(dialect, wanted)
        yield from _fetch(dialect, wanted)
    return [[asked.bounds() for asked in row] for row in rows]


class _Run(NamedTuple):
    """The arguments of `listings_along`, and the node of each listing."""

    prompt: list[int]
    rows: list[list[int]]
    top: int
    nodes: list[Node]


def _fetch_along(dialect: Dialect, wanted: dict[Node, _Wanted]) -> Waiting[None]:
    """Ask in one request for the places that follow each other, and take those out of `wanted`."""
    runs = []
    for node in sorted(wanted, key=lambda node: -len(wanted[node].prompt)):
        if node in wanted and (run := _run_up_to(node, wanted, dialect)):
            runs.append(run)
    replies = yield from gathered(dialect.listings_along(*run[:3]) for run in runs)
    for run, listings in zip(runs, replies, strict=True):
        if listings is None:  # The next turn asks again, in the other way.
            dialect.most_in_a_row = 0
            message = "has left out the scores along a prompt, so each token now takes a request."
            warnings.warn(f"{dialect.connection.name} {message}", stacklevel=1)
            continue
        if any(x.logprobs.keys() < set(row) for x, row in zip(listings, run.rows, strict=False)):
            raise SamplerError(f"{dialect.connection.name} left out log-probabilities.")
        for node, listing in zip(run.nodes, listings, strict=True):
            node.learn(listing)
        run.nodes[-1].top_tries += bool(run.top)


def _run_up_to(last: Node, wanted: dict[Node, _Wanted], dialect: Dialect) -> _Run | None:
    def fits_a_row(one: _Wanted) -> bool:
        return not one.top and len(one.tokens) <= dialect.most_in_a_row

    end = wanted[last]
    if not (end.top or fits_a_row(end)):
        return None
    places = [i for i, node in enumerate(end.above) if node in wanted and fits_a_row(wanted[node])]
    if not places:
        return None
    nodes = list(end.above[places[0] :])
    rows = []
    for node, token in zip(nodes, end.prompt[-len(nodes) :], strict=True):
        is_taken = node in wanted and fits_a_row(wanted[node])
        rows.append(list(wanted.pop(node).tokens) if is_taken else [token])
    del wanted[last]
    if end.top:
        return _Run(end.prompt, rows, dialect.most_top, [*nodes, last])
    named = list(end.tokens)
    return _Run([*end.prompt, named[0]], [*rows, named], 0, [*nodes, last])


def _fetch(dialect: Dialect, wanted: dict[Node, _Wanted]) -> Waiting[None]:
    # In some versions of vLLM, a request that names tokens spoils the top lists in its batch.
    tops = [node for node, one in wanted.items() if one.top]
    most_named = min((dialect.most_named_after(one.prompt) for one in wanted.values()), default=0)
    groups = {(): tops} if tops else dict(_by_named_tokens(wanted, most_named))
    batches = [
        (nodes[i : i + dialect.most_prompts], named)
        for named, nodes in groups.items()
        for i in range(0, len(nodes), dialect.most_prompts)
    ]
    replies = yield from gathered(
        dialect.generate(
            [wanted[node].prompt for node in nodes],
            Generation(named=named, top=0 if named else dialect.most_top),
        )
        for nodes, named in batches
    )
    for (nodes, named), continuations in zip(batches, replies, strict=True):
        for node, (_, listings) in zip(nodes, continuations, strict=True):
            if not listings or not listings[0].logprobs.keys() >= set(named):
                raise SamplerError(f"{dialect.connection.name} left out log-probabilities.")
            node.learn(listings[0])
            node.top_tries += not named


def _by_named_tokens(
    wanted: dict[Node, _Wanted], most: int
) -> Iterator[tuple[tuple[int, ...], list[Node]]]:
    """A request names one list of tokens for all its prompts, so short lists are pooled."""
    pools: list[tuple[set[int], list[Node]]] = [(set(), [])]
    groups = defaultdict(list)
    for node, one in wanted.items():
        tokens = list(one.tokens)
        while len(tokens) > most:
            groups[tuple(tokens[-most:])].append(node)
            del tokens[-most:]
        if len(pools[-1][0].union(tokens)) > most:
            pools.append((set(), []))
        pools[-1][0].update(tokens)
        pools[-1][1].append(node)
    for pooled, nodes in pools:
        groups[tuple(sorted(pooled))] += nodes
    return iter(groups.items())


def token_stats(
    dialect: Dialect, root: Node, request: TokenStatsRequest
) -> Waiting[list[list[Reading]]]:
    """No server gives a whole distribution, so the readings hold only log-probabilities."""
    if request.top > dialect.most_top:
        raise InputError(f"This server lists at most {dialect.most_top} tokens.", "top_logprobs")
    prefix = root.walk(request.prefix)[-1]
    reads_prompts = dialect.reads_prompts and not attached_to(request.prefix)
    rows = []
    for stem, text in zip(request.stems, request.texts, strict=True):
        nodes = prefix.walk([*stem, *text])[len(stem) : -1]
        prompt = [*request.prefix, *stem]
        rows.append((prompt, list(zip(nodes, text, strict=True))))
        wanted = {
            node: _Wanted([*prompt, *text[:i]], top=True)
            for i, node in enumerate(nodes)
            if (request.top and node.ceiling == 0)
            or not (reads_prompts or text[i] in node.logprobs)
        }
        if wanted:
            yield from _fetch(dialect, wanted)
    unknown = [row for row in rows if any(token not in node.logprobs for node, token in row[1])]
    given = yield from gathered(
        dialect.prompt_logprobs([*prompt, *(token for _, token in steps)], len(steps))
        for prompt, steps in unknown
    )
    for (_, steps), logprobs in zip(unknown, given, strict=True):
        for (node, token), logprob in zip(steps, logprobs, strict=True):
            node.learn(Listing({token: logprob}))
    return [[_reading(*step, request.top) for step in steps] for _, steps in rows]


def _reading(node: Node, token: int, top: int) -> Reading:
    likeliest = heapq.nlargest(top, node.logprobs.items(), key=lambda pair: pair[1])
    return Reading(node.logprobs[token], math.nan, -1, likeliest)
