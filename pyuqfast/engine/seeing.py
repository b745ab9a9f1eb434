"""What a prompt needs of a model that sees, wherever that model runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self


class ImageToken(int):
    """A token of a prompt that carries an image to the executor. To all other code it is an id."""

    image: Any
    row: int

    def __new__(cls, value: int, image: Any = None, row: int = 0) -> Self:
        token = super().__new__(cls, value)
        token.image = image
        token.row = row
        return token


def has_images(tokens: Sequence[int]) -> bool:
    return ImageToken in map(type, tokens)


def after_the_images(tokens: Sequence[int]) -> int:
    """Return the place that follows the last token of an image, or 0."""
    if not has_images(tokens):
        return 0
    return len(tokens) - [*map(type, reversed(tokens))].index(ImageToken)


class Page(NamedTuple):
    key: str  # equal only for equal pixels
    pixels: Any  # a PIL image


class Shown(Protocol):
    """The images of one prompt."""

    def expanded(self, text: str) -> str:
        """Put each image's own tokens, as text, where the chat template has left its place."""

    def attached(self, tokens: list[int]) -> list[int]:
        """Make the tokens of such a text carry the images."""


class Eyes(Protocol):
    """Each method raises InputError if the model reads only text."""

    @property
    def may_see(self) -> bool:
        """Say it without loading anything."""

    def settings(self) -> dict[str, Any]:
        """Describe what shapes the numbers of an image, beyond the text model."""

    def marker(self) -> str | None:
        """Return the text that stands for an image, or None if the chat template writes one."""

    def chat_template(self) -> str | None:
        """Return the template for chats with images, if that is not the tokenizer's."""

    def shown(self, pages: Sequence[Page]) -> Shown: ...
