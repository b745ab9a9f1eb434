"""Images in the token tree.

All images have the same tokens, so a tree that was keyed by those would answer about the wrong
picture. Here each row of each image gets an id of its own, above those of any vocabulary.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from pyuqfast._C import TokenTree
from pyuqfast.engine.kernels.tiles import Reach
from pyuqfast.engine.kernels.transfer import to_device
from pyuqfast.engine.models.image_rows import ImageRows
from pyuqfast.engine.models.vision.encoding import Encoded
from pyuqfast.engine.seeing import ImageToken

FIRST_ID = 1 << 30
LAST_ID = (1 << 31) - 1


class Tokens(NamedTuple):
    """Some nodes, as a model takes them."""

    ids: NDArray[np.int64]
    positions: NDArray[np.int64]  # for rotary embeddings
    images: ImageRows | None


class _Place(NamedTuple):
    first_id: int
    stand_in: int


class Gallery:
    """It holds no image alive: the prompts of the jobs do. `forget` drops the cached prefixes."""

    def __init__(self, tree: TokenTree, forget: Callable[[], None]) -> None:
        self._tree = tree
        self._forget = forget
        self._places = WeakKeyDictionary[Encoded, _Place]()
        self._next_id = FIRST_ID
        self._is_used = False

    def stretches(self, prefix: Sequence[int]) -> Iterator[tuple[list[int], int | None]]:
        """Yield a prefix's ids in stretches, each with the shift of the positions after it."""
        self._is_used = True
        stretch = []
        shift = before_the_image = 0
        for token in prefix:
            if not isinstance(token, ImageToken):
                stretch.append(token)
                continue
            image = token.image
            stretch.append(self._place_of(token).first_id + token.row)
            if token.row == 0:
                before_the_image = shift
            if (moved := before_the_image + int(image.shifts[token.row])) != shift:
                shift = moved
                yield stretch, shift
                stretch = []
        yield stretch, None

    def _place_of(self, token: ImageToken) -> _Place:
        if (place := self._places.get(token.image)) is None:
            place = self._places[token.image] = _Place(
                self._free_ids(len(token.image.rows)), int(token)
            )
        return place

    def _free_ids(self, count: int) -> int:
        """Ids are used again only once all have been, and the nodes that had them are gone."""
        if self._next_id + count > LAST_ID:
            self._forget()
            self._next_id = FIRST_ID
        taken = sorted((x.first_id, len(image.rows)) for image, x in self._places.items())
        for first, size in taken:
            if first < self._next_id + count and self._next_id < first + size:
                self._next_id = first + size
                return self._free_ids(count)
        self._next_id += count
        return self._next_id - count

    def _rows_of(self, ids: NDArray[np.int64]) -> tuple[Encoded, _Place, NDArray[np.int64]]:
        """Find the image of these ids, and their rows in it."""
        for image, place in self._places.items():
            if 0 <= ids[0] - place.first_id < len(image.rows):
                return image, place, ids - place.first_id
        raise RuntimeError("A pass holds an image that no job has.")

    def rest_of_the_run(self, node: int) -> int:
        """Count the nodes after this one that it sees, and that must therefore be in its pass."""
        if not self._is_used or (token := self._tree.tokens([node])[0]) < FIRST_ID:
            return 0
        image, _, (row,) = self._rows_of(np.array([token]))
        return int(image.run_ends[row] - row) if any(image.sees_ahead) else 0

    def tokens(self, nodes: Sequence[int], device: torch.device) -> Tokens:
        tree = self._tree
        ids = np.array(tree.tokens(nodes), np.int64)
        positions = np.array(tree.positions(nodes), np.int64)
        if not self._is_used:
            return Tokens(ids, positions, None)
        positions += tree.shifts(nodes)
        places = np.flatnonzero(ids >= FIRST_ID)
        if not len(places):
            return Tokens(ids, positions, None)

        rows = []
        by_axis = None
        reach = np.array(nodes)
        for some in self._by_image(places, ids):
            image, place, own = self._rows_of(ids[some])
            ids[some] = place.stand_in
            chosen = slice(int(own[0]), int(own[-1]) + 1)
            rows.append([table[chosen] for table in (image.rows, *image.deep_rows)])
            if image.offsets is not None:
                by_axis = (
                    np.tile(positions, (len(image.offsets), 1)) if by_axis is None else by_axis
                )
                by_axis[:, some] += image.offsets[:, chosen]
            if any(image.sees_ahead):
                reach[some] = reach[some + image.run_ends[chosen] - own]

        first, *deep = (torch.cat(tables) for tables in zip(*rows, strict=True))
        images = ImageRows(
            places=to_device(places, device),
            rows=first,
            deep_rows=deep,
            positions=None if by_axis is None else to_device(by_axis, device),
            reach=Reach(*(reach.tolist() if sees else () for sees in image.sees_ahead)),
        )
        return Tokens(ids, positions, images)

    def _by_image(
        self, places: NDArray[np.int64], ids: NDArray[np.int64]
    ) -> list[NDArray[np.int64]]:
        """Split the places where their ids do not go on, or another image begins."""
        own = ids[places]
        firsts = [place.first_id for place in self._places.values()]
        begins = (np.diff(own, prepend=-1) != 1) | np.isin(own, firsts)
        cuts = [*np.flatnonzero(begins), len(places)]
        return [places[start:end] for start, end in itertools.pairwise(cuts)]
