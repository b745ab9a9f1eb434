"""The rows of images in one forward pass, and how they get into transformers' own pass."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from pyuqfast.engine.kernels.tiles import Reach


class ImageRows(NamedTuple):
    places: Tensor  # among the pass's tokens
    rows: Tensor  # that take the place of their embeddings
    deep_rows: list[Tensor]  # that are added after each of the first layers
    positions: Tensor | None  # [axes, tokens], for all the pass's tokens
    reach: Reach


@contextlib.contextmanager
def given_to(view: Any, images: ImageRows | None) -> Iterator[None]:
    """Put the rows into the arguments of a view's text model, for the length of one pass."""
    if images is None:
        yield
        return
    trunk = view.get_decoder()
    fields = vars(trunk)
    replaced = fields.get("forward")
    forward = trunk.forward

    def with_images(input_ids: Tensor | None = None, **arguments: Any) -> Any:
        embedded = arguments.get("inputs_embeds")
        if embedded is None:
            embedded = trunk.get_input_embeddings()(input_ids)
        shape = embedded.shape[:2]
        rows = embedded.flatten(0, 1).index_copy(0, images.places, images.rows)
        arguments["inputs_embeds"] = rows.view_as(embedded)
        if images.positions is not None:
            arguments["position_ids"] = images.positions.view(-1, *shape).squeeze(0)
        if images.deep_rows:
            is_of_an_image = rows.new_zeros(len(rows)).index_fill_(0, images.places, 1).bool()
            arguments["visual_pos_masks"] = is_of_an_image.view(shape)
            arguments["deepstack_visual_embeds"] = images.deep_rows
        return forward(**arguments)

    fields["forward"] = with_images
    try:
        yield
    finally:
        del fields["forward"]
        if replaced:
            fields["forward"] = replaced
