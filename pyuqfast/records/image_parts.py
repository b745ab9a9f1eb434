"""Takes the images out of a request. In a message's text, a mark stays where each one was."""

from collections.abc import Mapping
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.records.completions import text_of
from pyuqfast.records.images import MAX_IMAGES, Image, Sources
from pyuqfast.records.rows import decoded

MARK = "\ufdd1"  # Unicode keeps this code for a program's own use.
COLUMNS = "image", "images"
_TYPES = "image", "image_url", "input_image"


def listed(*cells: Any) -> list[Any]:
    """Return the images of some arguments or cells, each of which has one or a list of them."""
    found: list[Any] = []
    for cell in map(decoded, cells):
        found += cell if isinstance(cell, (list, tuple)) else [cell]
    return [one for one in found if not (one is None or (isinstance(one, str) and not one.strip()))]


def taken_from(prompt: Any, given: list[Any], sources: Sources) -> tuple[Any, tuple[Image, ...]]:
    """Return the prompt with marks, and its images in their order.

    A part that names no image takes the next that is `given`. Any others go at the start of the
    user's last message. A prompt that is text gets no marks here.
    """
    left = list(given)
    by_message: list[list[Any]] = []
    if isinstance(prompt, (list, tuple)) and (given or any(map(_has_an_image, prompt))):
        messages = []
        for message in prompt:
            by_message.append([])
            messages.append(_with_marks(message, left, by_message[-1]))
        if left:
            _put_first(messages, by_message, left)
            left = []
        prompt = messages

    images = [image for own in by_message for image in own] + left
    if len(images) > MAX_IMAGES:
        raise InputError(
            f"There are {len(images):,} images, and the limit is {MAX_IMAGES}.", "images"
        )
    return prompt, tuple(Image(image, sources) for image in images)


def without_marks(text: str) -> str:
    return text.replace(MARK, "")


def _is_an_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def _has_an_image(message: Any) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list) and any(map(_is_an_image, content))


def _with_marks(message: Any, given: list[Any], found: list[Any]) -> Any:
    if not _has_an_image(message):
        return message
    parts = []
    for part in message["content"]:
        if _is_an_image(part):
            if (source := _source_of(part)) is None and not given:
                raise InputError("A message has an image part with no image in it.", "images")
            found.append(given.pop(0) if source is None else source)
        parts.append(MARK if _is_an_image(part) else part)
    return {**message, "content": text_of(parts)}


def _source_of(part: Mapping[str, Any]) -> Any:
    """Read a part as OpenAI, transformers or Anthropic writes it."""
    inner = part.get("image_url") or part.get("source")
    if isinstance(inner, str):
        return inner
    fields = inner if isinstance(inner, Mapping) else part
    if encoded := fields.get("base64") or fields.get("data"):
        return encoded if str(encoded).startswith("data:") else f"data:image;base64,{encoded}"
    named = (fields.get(name) for name in ("image", "url", "path"))
    return next((source for source in named if source is not None), None)


def _put_first(messages: list[Any], by_message: list[list[Any]], images: list[Any]) -> None:
    of_the_user = [
        i
        for i, one in enumerate(messages)
        if isinstance(one, Mapping) and one.get("role") == "user"
    ]
    if not of_the_user:
        raise InputError("Images need a user's message to go into.", "images")
    last = of_the_user[-1]
    content = MARK * len(images) + text_of(messages[last].get("content"))
    messages[last] = {**messages[last], "content": content}
    by_message[last][:0] = images
