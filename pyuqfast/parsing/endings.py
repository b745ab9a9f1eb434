"""Whether the text that follows an answer's spelling ends the answer."""

import re

from pyuqfast.parsing.reading import PHRASE

# After a number these end it only if no digit follows, which takes one more token to tell.
SEPARATORS = (".", ",", "/", "．", "，")
# A JSON string, list, object, boolean or null shows its own end, so its kind needs no ending.
CLOSED = "closed"

# "Yes" and "No" are tokens of their own, so the pass that would look at their ends is saved.
WORD = "word"
_GOES_ON = {
    "number": re.compile(r"[.,/．，]?\d"),
    **dict.fromkeys(["choice", "label", PHRASE], re.compile(r"[^\W_]")),
    "json_number": re.compile(r"[\d.eE]"),
}
_ENDS_TEXT = re.compile(r"""[ \t]*[.!?。！？।؟\r\n]|[*_`"”」)\]}$]|['’](?!\w)|\\[)\]]|</""")


def ends(kind: str, following: str) -> bool:
    """Whether the text ends an answer of this kind. It does not while that is still open."""
    if kind in (CLOSED, WORD):
        return True
    if kind in ("text", "formula", "option"):
        return bool(_ENDS_TEXT.match(following))
    is_open = not following or (kind == "number" and following in SEPARATORS)
    return not is_open and not _GOES_ON[kind].match(following)
