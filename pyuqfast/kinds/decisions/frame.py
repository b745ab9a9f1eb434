"""What all the inputs of a batch share in their prompts, worked out once."""

from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakKeyDictionary

from pyuqfast import _checks
from pyuqfast.method.member import Member
from pyuqfast.prompts.vocabulary import Vocabulary
from pyuqfast.records.images import Image

_T = TypeVar("_T")

_MARKER = "Zq7marker"
_MOST_KNOWN = 1024
_KNOWN = WeakKeyDictionary[Vocabulary, dict[Hashable, object]]()


def once(vocabulary: Vocabulary, key: Hashable, make: Callable[[], _T]) -> _T:
    """Return what `make` gave for this key, unless that has been forgotten."""
    known = _KNOWN.setdefault(vocabulary, {})
    if (value := known.get(key)) is None:
        if len(known) >= _MOST_KNOWN:
            known.clear()
        value = known[key] = make()
    return value  # type: ignore[return-value]


class Frame:
    """The chat template's text before and after one message from a user."""

    def __init__(self, member: Member, system: str | None, images: tuple[Image, ...] = ()) -> None:
        rendered = member.prompter.frame(_MARKER, system, images)
        self.shown = rendered.shown
        self.opening, _, closing = rendered.text.rpartition(_MARKER)
        self.is_chat = bool(rendered.messages)
        self.closing = closing + member.thoughts.skipped(rendered.text) if self.is_chat else "\n"

    @classmethod
    def of(cls, member: Member, system: str | None, images: tuple[Image, ...] = ()) -> "Frame":
        if system:
            _checks.text("The system prompt", system)
        if images:
            return cls(member, system, images)
        key = "frame", system, member.prompter.template_state
        return once(member.vocabulary, key, lambda: cls(member, system))
