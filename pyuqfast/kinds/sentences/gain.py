"""How much likelier a reply's tokens are with its context than without."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pyuqfast.engine.requests import HiddenMeansRequest, Job, TokenStatsRequest
from pyuqfast.errors import checking
from pyuqfast.method.member import Member
from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.method.reply_tokens import Tokenised
from pyuqfast.parsing.reading import MARKS
from pyuqfast.prompts.chat import checked_messages
from pyuqfast.prompts.prompter import Question

_RUN = 4  # words in a row, by which a prompt is found to hold the context
_LEAST_HELD = 12  # words. Fewer may be in a question by chance.
_HAN_OR_KANA = "\u3040-\u30ff\u3400-\u9fff"  # which are written with no spaces
# JSON's escapes for white space are no words.
_WORD = re.compile(rf"\\[nrt]|([{_HAN_OR_KANA}]|(?:(?![{_HAN_OR_KANA}])[\w{MARKS}])+)")
_CLOSERS = '.!?"\\]},。！？」』»”…।؟'  # which are left where the context stood
_ESCAPED = re.compile(r"\\u(?![dD][89a-fA-F])([\da-fA-F]{4})")


class _Pass:
    """The reply after one prompt. `spans` are its sentences, and its text begins at `first`."""

    def __init__(
        self, member: Member, question: Question, reply: str, first: int, spans: list[Any]
    ) -> None:
        self.prompt = prompt = PromptTokens(member, question._replace(has_own_format=True))
        marks = member.extractor.thoughts.after(prompt.prompt.text).opened
        text = (marks.to_reply if marks else "") + reply[first:]
        with checking("reply"):
            member.prompter.refuse_far_too_long("The reply", text)
            self.reply = Tokenised(prompt, text)
        shift = len(text) - len(reply)
        self.spans = [self.reply.span(start + shift, end + shift) for start, end in spans]

    def logprobs(self) -> Job[list[list[float]]]:
        """Of each sentence's tokens."""
        tokens, first = self.reply.tokens, self.reply.first
        (row,) = yield TokenStatsRequest(self.prompt.prefix, [tokens[:first]], [tokens[first:]])
        logprobs = [0.0] * first + [max(reading.logprob, -1e4) for reading in row]
        return [logprobs[span] for span in self.spans]


class Passes:
    def __init__(
        self, member: Member, question: Question, reply: str, first: int, spans: list[Any]
    ) -> None:
        both = question, question._replace(context="")
        self._with, self._without = (_Pass(member, one, reply, first, spans) for one in both)
        self.prompt_tokens = len(self._with.prompt.prompt.tokens)

    def measures(self, sentences: Sequence[int]) -> Job[dict[int, dict[str, float]]]:
        if not sentences:
            return {}
        with_it, without = (yield from self._with.logprobs()), (yield from self._without.logprobs())
        return {i: _measures(with_it[i], without[i]) for i in sentences}

    def hidden_means(self, sentences: Sequence[int]) -> Job[Any]:
        """[sentences, values]: the mean over each one's rows, after the context."""
        one, spans = self._with, [self._with.spans[i] for i in sentences]
        return (yield HiddenMeansRequest(one.prompt.prefix, [one.reply.tokens], [spans]))[0]


def _measures(with_it: list[float], without: list[float]) -> dict[str, float]:
    gains = [a - b for a, b in zip(reversed(with_it), reversed(without), strict=False)]
    measures = {"gain": (sum(with_it) - sum(without)) / len(with_it), "logprob": fmean(with_it)}
    measures |= {"logprob_without_context": fmean(without), "lowest_logprob": min(with_it)}
    return measures | {"lowest_gain": min(gains), "tokens": len(with_it)}


def _unescaped(text: str) -> str:
    """`json.dumps` writes every letter outside ASCII as an escape."""
    return _ESCAPED.sub(lambda escape: chr(int(escape[1], 16)), text)


def without_the_context(question: Question) -> Question:
    """An application's prompt often holds the context already, however it is indented or quoted.

    Such a prompt is replaced by what is left of its user's last message.
    """
    prompt = question.prompt
    if not isinstance(prompt, (str, list, tuple)):
        return question
    messages = (
        [{"role": "user", "content": prompt}]
        if isinstance(prompt, str)
        else checked_messages(prompt)
    )
    context = [word.lower() for word in _WORD.findall(_unescaped(str(question.context))) if word]
    length = min(_RUN, len(context))
    runs = {tuple(context[i : i + length]) for i in range(len(context) - length + 1)}

    def rest(text: str) -> tuple[str, int]:
        """Without the context's words, and how many those were."""
        text = _unescaped(text)
        found = [word for word in _WORD.finditer(text) if word[1]]
        every = [word[1].lower() for word in found]
        starts = (i for i in range(len(every)) if length and tuple(every[i : i + length]) in runs)
        held = {place for i in starts for place in range(i, i + length)}
        kept, at = [], 0
        for i in sorted(held):
            kept += [] if i - 1 in held else [text[at : found[i].start()]]
            at = found[i].end()
        left = (piece.strip().lstrip(_CLOSERS).strip() for piece in (*kept, text[at:]))
        return "\n".join(x for x in left if any(map(str.isalnum, x))) if held else text, len(held)

    rests = [rest(message.get("content") or "") for message in messages]
    is_long = len(context) >= _RUN
    if not is_long or max(count for _, count in [*rests, rest(question.system or "")]) < min(
        _LEAST_HELD, len(context)
    ):
        return question
    asking = [
        (m["content"], *x) for m, x in zip(messages, rests, strict=True) if m["role"] == "user"
    ]
    text, left, count = asking[-1] if asking else ("", "", 0)
    left = (left if count >= min(_LEAST_HELD, len(context)) else text) or "..."
    return question._replace(
        prompt=left if isinstance(prompt, str) else [{"role": "user", "content": left}], system=None
    )
