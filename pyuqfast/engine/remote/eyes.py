"""Images for a model on a server. The prompt's first token carries them to each request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pyuqfast.engine.seeing import ImageToken, Page
from pyuqfast.errors import InputError
from pyuqfast.records.images import data_url


class Attached(NamedTuple):
    """The images of one prompt."""

    urls: list[str]  # data URLs
    tokenizer: Any
    marker: str | None

    def expanded(self, text: str) -> str:
        return text

    def attached(self, tokens: list[int]) -> list[int]:
        if self.marker and self.tokenizer.encode(self.text_of(tokens), verbose=False) != tokens:
            raise InputError(
                "llama.cpp takes images only with text, and this prompt's text would give it other "
                "tokens than ours. It may quote one of the model's control tokens.",
                "images",
            )
        return [ImageToken(tokens[0], self), *tokens[1:]]

    def text_of(self, tokens: Sequence[int]) -> str:
        """Return the text that a server makes these tokens of. It adds its own BOS token."""
        added = self.tokenizer.encode("")
        own = tokens[len(added) :] if list(tokens[: len(added)]) == added else tokens
        return self.tokenizer.decode(list(own), clean_up_tokenization_spaces=False)


def attached_to(prompt: Sequence[int]) -> Attached | None:
    return prompt[0].image if prompt and isinstance(prompt[0], ImageToken) else None


class ServerEyes(NamedTuple):
    tokenizer: Any
    may_see: bool
    image_marker: str | None  # llama.cpp's

    def settings(self) -> dict[str, Any]:
        if not self.may_see:
            raise InputError(
                "The server's model reads only text: start it with --mmproj.", "images"
            )
        return {"vision": "the server's"}

    def marker(self) -> str | None:
        self.settings()
        return self.image_marker

    def chat_template(self) -> None:
        return None

    def shown(self, pages: Sequence[Page]) -> Attached:
        return Attached([data_url(page.pixels) for page in pages], self.tokenizer, self.marker())
