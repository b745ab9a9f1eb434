"""Finds out what a model makes of one image, by stopping its pass at the text model's door.

Every family has its own encoder and its own way to call it. But all hand their text model the same
few things: embeddings, positions and masks. A model that hands it anything else is refused.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyuqfast.errors import UnsupportedModelError

# Arguments of a text model that we supply ourselves, or that follow from the tokens.
_KNOWN = {"inputs_embeds", "position_ids", "attention_mask", "cache_position", "per_layer_inputs"}
_KNOWN |= {"visual_pos_masks", "deepstack_visual_embeds", "token_type_ids", "mm_token_type_ids"}


class SeesAhead(NamedTuple):
    """In which layers the tokens of an image see each other both ways."""

    full: bool = False
    windowed: bool = False


@dataclass(frozen=True, eq=False)
class Encoded:
    """An image as the text model gets it. A run is a stretch of its tokens with no text in it."""

    rows: Tensor  # [tokens, hidden size]
    deep_rows: list[Tensor]  # Qwen3-VL adds these after each of its first layers.
    run_ends: NDArray[np.int64]  # for each token, the last of its run
    # Qwen's images take fewer positions than they have tokens. This is how far the positions of
    # later text have moved, at each token. It changes at the end of a run.
    shifts: NDArray[np.int64]
    offsets: NDArray[np.int64] | None  # [axes, tokens]: from the shifted position to each axis's
    sees_ahead: SeesAhead

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in (self.rows, *self.deep_rows))


class _ReachedError(Exception):
    """It carries the text model's arguments out of the pass."""


def stop_at_the_text_model(view: Any) -> None:
    def stop(*unnamed: Any, **arguments: Any) -> None:
        raise _ReachedError(arguments | {str(i): value for i, value in enumerate(unnamed)})

    vars(view.get_decoder())["forward"] = stop


def encode(view: Any, inputs: dict[str, Any], is_of_the_image: NDArray[np.bool_]) -> Encoded:
    """`inputs` are the processor's, for a text with one image and at least one token after it."""
    try:
        view(**inputs, use_cache=False)
    except _ReachedError as reached:
        given = reached.args[0]
    else:
        raise UnsupportedModelError("its images do not pass through its text model")
    others = [name for name, x in given.items() if isinstance(x, Tensor) and name not in _KNOWN]
    if others or given.get("inputs_embeds") is None:
        raise UnsupportedModelError(f"its text model takes an image as {[*others, 'tokens'][0]}")

    places = np.flatnonzero(is_of_the_image)
    is_last = np.append(np.diff(places) > 1, True)
    ends = np.flatnonzero(is_last)
    run_ends = ends[np.searchsorted(ends, np.arange(len(places)))]
    shifts, offsets = _positions(given.get("position_ids"), is_of_the_image, is_last)
    return Encoded(
        rows=given["inputs_embeds"][0, places.tolist()],
        deep_rows=list(given.get("deepstack_visual_embeds") or ()),
        run_ends=run_ends,
        shifts=shifts,
        offsets=offsets,
        sees_ahead=_sees_ahead(given.get("attention_mask"), is_of_the_image),
    )


def _positions(
    given: Tensor | None, is_of_the_image: NDArray[np.bool_], is_last: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[np.int64] | None]:
    length = len(is_of_the_image)
    places = np.flatnonzero(is_of_the_image)
    if given is None:
        return np.zeros(len(places), np.int64), None
    moved = given.reshape(-1, length)[-3:].cpu().numpy() - np.arange(length)

    changes = np.zeros(length, np.int64)
    changes[places[is_last]] = np.diff(moved[0, places[is_last] + 1], prepend=0)
    shifts = changes.cumsum()
    if (moved != shifts)[:, ~is_of_the_image].any():
        raise UnsupportedModelError("it gives the text around an image positions of its own")
    offsets = (moved - shifts)[:, places]
    return shifts[places], offsets if offsets.any() else None


def _sees_ahead(masks: Any, is_of_the_image: NDArray[np.bool_]) -> SeesAhead:
    """A mask may let a token see ahead only to the end of its own run."""
    runs = np.cumsum(np.diff(is_of_the_image, prepend=False))
    in_one_run = np.triu((runs[:, None] == runs) & is_of_the_image[:, None], 1)

    def sees_ahead(mask: Any) -> bool:
        if not isinstance(mask, Tensor) or mask.dim() < 4:
            if not (mask is None or isinstance(mask, Tensor)):
                raise UnsupportedModelError("its masks cannot be read")
            return False
        is_seen = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0
        ahead = np.triu(is_seen.cpu().numpy(), 1)
        if ahead.any() and not np.array_equal(ahead, in_one_run):
            raise UnsupportedModelError("the tokens of its prompts see both ways")
        return bool(ahead.any())

    by_type = masks if isinstance(masks, dict) else {"full_attention": masks}
    full = by_type.get("full_attention")
    return SeesAhead(sees_ahead(full), sees_ahead(by_type.get("sliding_attention", full)))
