"""Answers a `SampleRequest` on a server.

The server writes each path to its own end, in one request. The job is then shown the path's pauses
one by one, and the path is cut where the job ends it. If the server stopped sooner, it goes on.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from pyuqfast.engine.remote.connection import numeric_seed, submit
from pyuqfast.engine.remote.dialects import (
    NEUTRAL,
    Continuation,
    Dialect,
    Generation,
    Listing,
    options_of,
)
from pyuqfast.engine.remote.knowledge import Node
from pyuqfast.engine.remote.waiting import Waiting
from pyuqfast.engine.requests import PathStart, Pause, Resume, SampleRequest

_MOST_TOP = 20  # a longer list at every token would cost more than the requests that it saves
_KEPT_LISTINGS = 64  # at a path's end, where its answer is


class _Path:
    def __init__(self, number: int, start: PathStart, tip: Node) -> None:
        self.number = number
        self.start = start
        self.tip = tip.walk(start.stem)[-1]
        self.may_stop = start.may_stop
        self.watched = False
        self.must_not_stop = False  # The server stopped too soon, so the token is drawn again.
        self.drawn: list[int] = []
        self.listings: list[Listing | None] = []


def sample(
    dialect: Dialect, root: Node, request: SampleRequest, show: Callable[[Pause], Resume]
) -> Waiting[list[list[int]]]:
    prefix = root.walk(request.prefix)[-1]
    how = _generation(dialect, request)
    paths = [_Path(number, start, prefix) for number, start in enumerate(request.starts)]
    replies: dict[Future[list[Continuation]], _Path] = {}

    def send(path: _Path) -> None:
        used = path.start.draws_used + len(path.drawn)
        seed = numeric_seed(f"{path.start.seed} {used} {path.must_not_stop}")
        own = replace(
            how, limit=request.limit - len(path.drawn), seed=seed if dialect.takes_seeds else None
        )
        if path.must_not_stop:  # to draw again without the stop tokens is as if they were barred
            own = replace(own, limit=1, barred=how.stop, top=0, named=())
        prompt = [*request.prefix, *path.start.stem, *path.drawn]
        replies[submit(dialect.generate([prompt], own))] = path

    try:
        for path in paths:
            send(path)
        while replies:
            yield list(replies)
            for reply in [reply for reply in replies if reply.done()]:
                path = replies.pop(reply)
                # In another request, a grammar would start again from its beginning.
                if _follow(path, reply.result()[0], request, show) or request.grammar:
                    _remember(path)
                else:
                    send(path)
    finally:
        for reply in replies:
            reply.cancel()
    return [path.drawn for path in paths]


def _generation(dialect: Dialect, request: SampleRequest) -> Generation:
    """What the server lists as it samples spares most of the requests for scoring."""
    options = options_of(request.sampling)
    if request.grammar:  # its lists would be of the tokens that the grammar allows
        schema = request.grammar.schema.enforced()
        return Generation(options=options, stop=sorted(request.stop), schema=schema)
    how = Generation(options=options, stop=sorted(request.stop), stop_texts=request.likely_ends)
    is_raw = options == NEUTRAL
    if not (dialect.ignores_temperature or is_raw):
        return how
    if 0 < len(request.to_be_scored) <= dialect.most_named_after(request.prefix):
        return replace(how, named=request.to_be_scored)
    return replace(how, top=min(dialect.most_top, _MOST_TOP))


def _follow(
    path: _Path, more: Continuation, request: SampleRequest, show: Callable[[Pause], Resume]
) -> bool:
    """Add tokens to the path, and return whether it has ended."""
    for i, token in enumerate(more.tokens):
        if token in request.stop and not (path.may_stop or path.must_not_stop):
            path.must_not_stop = True
            return False
        path.drawn.append(token)
        path.listings.append(more.listings[i] if i < len(more.listings) else None)
        ended = token in request.stop or len(path.drawn) == request.limit
        path.must_not_stop = False
        path.may_stop = path.may_stop or not _holds(request.blank, token)
        if not ended and (path.watched or _holds(request.pause_after, token)):
            orders = show(Pause({path.number: path.drawn}))
            ended = bool(orders.end)
            path.watched = bool(orders.watch)
        if ended:
            path.listings += more.listings[i + 1 : i + 2]  # of what follows the path
            return True
    return False


def _holds(tokens: bytes, token: int) -> bool:
    return token < len(tokens) and bool(tokens[token])


def _remember(path: _Path) -> None:
    nodes = path.tip.walk(path.drawn)
    first_kept = len(path.drawn) - _KEPT_LISTINGS
    for i, listing in enumerate(path.listings):
        if listing and i < first_kept:
            own = {t: value for t, value in listing.logprobs.items() if t == path.drawn[i]}
            nodes[i].learn(Listing(own))
        elif listing:
            nodes[i].learn(listing)
    path.listings.clear()
