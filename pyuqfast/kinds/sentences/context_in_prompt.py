"""Takes the context out of a prompt that holds it already, however it is indented or quoted."""

import re
from typing import NamedTuple

from pyuqfast.parsing.reading import MARKS
from pyuqfast.prompts.chat import checked_messages
from pyuqfast.prompts.prompter import Prompt, Question

_RUN = 4  # words in a row, by which a prompt is found to hold the context
_LEAST_HELD = 12  # words. Fewer may be in a question by chance.
_HAN_OR_KANA = "\u3040-\u30ff\u3400-\u9fff"  # which are written with no spaces
# JSON's escapes for white space are no words.
_WORD = re.compile(rf"\\[nrt]|([{_HAN_OR_KANA}]|(?:(?![{_HAN_OR_KANA}])[\w{MARKS}])+)")
_CLOSERS = '.!?"\\]},。！？」』»”…।؟'  # which are left where the context stood
_ESCAPED = re.compile(r"\\u(?![dD][89a-fA-F])([\da-fA-F]{4})")


class _Rest(NamedTuple):
    text: str  # without the context's words
    removed: int  # how many words those were


def without_the_context(question: Question) -> Question:
    """Replace such a prompt by what is left of its user's last message."""
    prompt = question.prompt
    if not isinstance(prompt, (str, list, tuple)):
        return question
    is_text = isinstance(prompt, str)
    messages = [{"role": "user", "content": prompt}] if is_text else checked_messages(prompt)
    context = [word.lower() for word in _WORD.findall(_unescaped(str(question.context))) if word]
    if len(context) < _RUN:
        return question

    runs = {tuple(context[i : i + _RUN]) for i in range(len(context) - _RUN + 1)}
    enough = min(_LEAST_HELD, len(context))
    texts = [str(message.get("content") or "") for message in messages]
    rests = [_without(text, runs) for text in [*texts, question.system or ""]]
    if all(rest.removed < enough for rest in rests):
        return question

    asked = "..."
    if of_the_user := [i for i, message in enumerate(messages) if message["role"] == "user"]:
        last = of_the_user[-1]
        asked = (rests[last].text if rests[last].removed >= enough else texts[last]) or asked
    bare: Prompt = asked if is_text else [{"role": "user", "content": asked}]
    return question._replace(prompt=bare, system=None)


def _without(text: str, runs: set[tuple[str, ...]]) -> _Rest:
    text = _unescaped(text)
    matches = [match for match in _WORD.finditer(text) if match[1]]
    words = [match[1].lower() for match in matches]
    starts = (i for i in range(len(words)) if tuple(words[i : i + _RUN]) in runs)
    held = {place for start in starts for place in range(start, start + _RUN)}

    pieces = []
    end = 0
    for i in sorted(held):
        if i - 1 not in held:
            pieces.append(text[end : matches[i].start()])
        end = matches[i].end()
    pieces = [piece.strip().lstrip(_CLOSERS).strip() for piece in (*pieces, text[end:])]
    return _Rest("\n".join(piece for piece in pieces if any(map(str.isalnum, piece))), len(held))


def _unescaped(text: str) -> str:
    """`json.dumps` writes every letter outside ASCII as an escape."""
    return _ESCAPED.sub(lambda escape: chr(int(escape[1], 16)), text)
