"""A long reply. Each sentence is one part: its tokens are scored with the context and without."""

from statistics import fmean
from typing import Any

from pyuqfast import config
from pyuqfast.errors import InputError, checking
from pyuqfast.estimate import Estimate, Sentence, Usage
from pyuqfast.measures.statistics import sigmoid
from pyuqfast.method.chat import checked_messages
from pyuqfast.method.member import Member
from pyuqfast.method.read import PathReader
from pyuqfast.method.render import Question
from pyuqfast.method.tokenised import Tokenised
from pyuqfast.parsing.segments import sentence_spans
from pyuqfast.parsing.thoughts import Thoughts
from pyuqfast.runtime.requests import HiddenMeansRequest, Job, TokenStatsRequest

LEAST_TOKENS = 4  # a shorter fragment, such as "Sure!", gets no number
_LEAST_PASSAGE = 20  # characters. Shorter text may be in a prompt by chance.


class _Pass:
    """The reply after one prompt. `spans` are its sentences, and its text begins at `first`."""

    def __init__(
        self, member: Member, question: Question, reply: str, first: int, spans: list[Any]
    ) -> None:
        self.reader = reader = PathReader(member, question._replace(has_own_format=True))
        marks = reader.extractor.thoughts.opened
        text = (marks.to_reply if marks else "") + reply[first:]
        with checking("reply"):
            member.prompter.refuse_far_too_long("The reply", text)
            self.whole = Tokenised(reader, text)
        shift = len(text) - len(reply)
        self.spans = [self.whole.span(start + shift, end + shift) for start, end in spans]

    def logprobs(self) -> Job[list[list[float]]]:
        """Of each sentence's tokens."""
        tokens, first = self.whole.tokens, self.whole.first
        (row,) = yield TokenStatsRequest(self.reader.prefix, [tokens[:first]], [tokens[first:]])
        logprobs = [0.0] * first + [max(reading.logprob, -1e4) for reading in row]
        return [logprobs[span] for span in self.spans]


class LongReply:
    def __init__(self, member: Member, question: Question, reply: str) -> None:
        if not (question.context or "").strip():
            raise InputError(
                "Sentences are checked against a `context`, and there is none. For a reply that "
                "ends in a short answer, use check.",
                "context",
            )
        self.context, self._reply = str(question.context), reply
        first = Thoughts(member.extractor.thoughts.families).leading(reply)[1]
        first = len(reply) if first is None else first
        self.spans = [(first + start, first + end) for start, end in sentence_spans(reply[first:])]
        self._with, self._without = (
            _Pass(member, one, reply, first, self.spans) for one in _both_ways(question)
        )
        self.form = self._with.reader.prompt.form
        sizes = (span.stop - span.start for span in self._with.spans)
        self.judged = [
            i
            for i, (size, (start, end)) in enumerate(zip(sizes, self.spans, strict=True))
            if size >= LEAST_TOKENS and any(map(str.isalnum, reply[start:end]))
        ]

    def hidden_means(self) -> Job[Any]:
        """[judged sentences, values]: the mean over each one's rows, after the context."""
        one, spans = self._with, [self._with.spans[i] for i in self.judged]
        return (yield HiddenMeansRequest(one.reader.prefix, [one.whole.tokens], [spans]))[0]

    def estimate(self) -> Job[Estimate]:
        probe, numbers = self._with.reader.member.probe_of("sentences"), dict[int, Any]()
        if self.judged:
            with_it = yield from self._with.logprobs()
            logits = probe.bias + (yield from self.hidden_means()) if probe else ()
            without = yield from self._without.logprobs()
            numbers = {i: _numbers(with_it[i], without[i]) for i in self.judged}
            for i, (logit,) in zip(self.judged, logits, strict=False):
                numbers[i]["measures"]["probe"] = sigmoid(float(logit))
        sentences = tuple(
            Sentence(text=self._reply[start:end], start=start, end=end, **numbers.get(i, {}))
            for i, (start, end) in enumerate(self.spans)
        )
        # A reply is as good as its weakest sentence.
        each = [{"support": x["support"], **x["measures"]} for x in numbers.values()]
        names = [name for name in ("support", "probe") if each and name in each[0]]
        return Estimate(
            status="ok" if numbers else "no_answer",
            measures={name: min(one[name] for one in each) for name in names},
            seen_by_probe=bool(probe and probe.has_seen(self.context)),
            reply=self._reply,
            sentences=sentences,
            context_digest=config.digest(" ".join(self.context.split())),
            usage=Usage(len(self._with.reader.prompt.tokens), 0),
        )


def _numbers(with_it: list[float], without: list[float]) -> dict[str, Any]:
    gains = [a - b for a, b in zip(reversed(with_it), reversed(without), strict=False)]
    measures = {"logprob": fmean(with_it), "logprob_without_context": fmean(without)}
    measures |= {"lowest_logprob": min(with_it), "lowest_gain": min(gains), "tokens": len(with_it)}
    return {"support": (sum(with_it) - sum(without)) / len(with_it), "measures": measures}


def _both_ways(question: Question) -> tuple[Question, Question]:
    """With the context once, and without it. An application's prompt often holds it already."""
    prompt, context = question.prompt, str(question.context)
    messages = checked_messages(prompt) if isinstance(prompt, (list, tuple)) else []
    texts = [message.get("content") or "" for message in messages] or [str(prompt)]
    passages = [passage.strip() for passage in context.split("\n\n")]
    inside = [x for x in passages if len(x) >= _LEAST_PASSAGE and any(x in text for text in texts)]
    if not inside:
        return question, question._replace(context="")
    for passage in inside:
        texts = [text.replace(passage, "...") for text in texts]
    others = "\n\n".join(x for x in passages if len(x) >= _LEAST_PASSAGE and x not in inside)
    bare = [{**m, "content": text} for m, text in zip(messages, texts, strict=False)] or texts[0]
    return question._replace(context=others), question._replace(prompt=bare, context="")
