"""How much likelier a reply's tokens are with its context than without."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pyuqfast.engine.requests import HiddenMeansRequest, Job, TokenStatsRequest
from pyuqfast.errors import checking
from pyuqfast.method.member import Member
from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.method.reply_tokens import ReplyTokens
from pyuqfast.prompts.prompter import Question

_LEAST_LOGPROB = -1e4

Spans = Sequence[tuple[int, int]]


class _Pass:
    """The reply after one prompt. `spans` are its sentences, and its text begins at `first`."""

    def __init__(
        self, member: Member, question: Question, reply: str, first: int, spans: Spans
    ) -> None:
        self.prompt = PromptTokens(member, question)
        opened = member.thoughts.after(self.prompt.prompt.text).opened
        text = (opened.to_reply if opened else "") + reply[first:]
        with checking("reply"):
            member.prompter.refuse_far_too_long("The reply", text)
            self.reply = ReplyTokens(self.prompt, text)
        shift = len(text) - len(reply)
        self.spans = [self.reply.span(start + shift, end + shift) for start, end in spans]

    def logprobs(self) -> Job[list[list[float]]]:
        """Return the log-probabilities of each sentence's tokens."""
        tokens = self.reply.tokens
        first = self.reply.first
        (row,) = yield TokenStatsRequest(self.prompt.prefix, [tokens[:first]], [tokens[first:]])
        logprobs = [0.0] * first + [max(reading.logprob, _LEAST_LOGPROB) for reading in row]
        return [logprobs[span] for span in self.spans]


class Passes:
    """The reply after its prompt with the context, and after the same without."""

    def __init__(
        self, member: Member, question: Question, reply: str, first: int, spans: Spans
    ) -> None:
        self._with = _Pass(member, question, reply, first, spans)
        self._without = _Pass(member, question._replace(context=""), reply, first, spans)
        self.prompt_tokens = len(self._with.prompt.prompt.tokens)

    def measures(self, sentences: Sequence[int]) -> Job[dict[int, dict[str, float]]]:
        if not sentences:
            return {}
        with_context = yield from self._with.logprobs()
        without = yield from self._without.logprobs()
        return {i: _measures(with_context[i], without[i]) for i in sentences}

    def hidden_means(self, sentences: Sequence[int]) -> Job[Any]:
        """Average each sentence's hidden rows after the context: [sentences, values]."""
        spans = [self._with.spans[i] for i in sentences]
        request = HiddenMeansRequest(self._with.prompt.prefix, [self._with.reply.tokens], [spans])
        return (yield request)[0]


def _measures(with_context: list[float], without: list[float]) -> dict[str, float]:
    # The first token may span a join with the prompt, so the two are lined up from their ends.
    pairs = zip(reversed(with_context), reversed(without), strict=False)
    return {
        "gain": (sum(with_context) - sum(without)) / len(with_context),
        "logprob": fmean(with_context),
        "logprob_without_context": fmean(without),
        "lowest_logprob": min(with_context),
        "lowest_gain": min(first - second for first, second in pairs),
        "tokens": len(with_context),
    }
