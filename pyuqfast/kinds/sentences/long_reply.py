"""A long reply. Each sentence gets a gain from the model, and a reading by the checker."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pyuqfast._digests import text_digest
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, TooLongError
from pyuqfast.estimate import LOW_SUPPORT, Estimate, Sentence, Usage
from pyuqfast.kinds.sentences import entailment, gain, mismatch, support, talk
from pyuqfast.kinds.sentences.checker import Checker, check_language
from pyuqfast.kinds.sentences.claims import Claim, claims
from pyuqfast.kinds.sentences.context_in_prompt import without_the_context
from pyuqfast.kinds.sentences.entailment import Finding
from pyuqfast.kinds.sentences.evidence import Index, index_of
from pyuqfast.kinds.sentences.segments import sentence_spans
from pyuqfast.measures.statistics import sigmoid
from pyuqfast.method.batched_jobs import in_a_thread
from pyuqfast.method.member import Member
from pyuqfast.prompts.prompter import Question, last_message
from pyuqfast.prompts.thoughts import Thoughts

_QUICK_CHARACTERS = 4000  # of a context that is searched in the loop's own thread
_EVIDENCE_FOR_THE_GAIN = 3, 1  # sentences for each claim, where the context does not fit the model


class LongReply:
    """Without a `member` there is no gain, and without a `checker` there is nothing else."""

    def __init__(
        self,
        member: Member | None,
        checker: Checker | None,
        question: Question,
        passages: Sequence[str],
        reply: str,
    ) -> None:
        self._member = member
        self._checker = checker
        self._question = question
        self._passages = tuple(passages)
        self._reply = reply
        self.context = str(question.context)

        thoughts = Thoughts(member.thoughts.families) if member else Thoughts()
        after_thought = thoughts.leading(reply)[1]
        self._first = len(reply) if after_thought is None else after_thought
        spans = sentence_spans(reply[self._first :])
        self._spans = [(self._first + start, self._first + end) for start, end in spans]
        self._passes: gain.Passes | None = None
        self.judged: list[int] = []  # the sentences that have a gain

    def estimate(self) -> Job[Estimate]:
        is_quick = len(self.context) + len(self._reply) < _QUICK_CHARACTERS
        searched = self._searched() if is_quick else (yield from in_a_thread(self._searched))
        question, index, claimed = searched
        measures = yield from self._measures(question, index, claimed)

        sentences = [
            Sentence(
                text=self._reply[start:end], start=start, end=end, measures=measures.get(i, {})
            )
            for i, (start, end) in enumerate(self._spans)
        ]
        if self._checker:
            work = partial(entailment.findings, self._checker, index, list(claimed.values()))
            findings = (yield from in_a_thread(work)) if claimed else []
            for (i, claim), finding in zip(claimed.items(), findings, strict=True):
                sentences[i] = _as_checked(sentences[i], claim, finding, index)
        else:
            for i, claim in claimed.items():
                sentences[i] = _by_its_gain(sentences[i], claim, index)
            yield from self._find_talk(sentences, claimed)
        return self._of_the_whole(sentences)

    def hidden_means(self) -> Job[Any]:
        assert self._passes
        return self._passes.hidden_means(self.judged)

    def _searched(self) -> tuple[Question, Index, dict[int, Claim]]:
        """Return the question without the context, the context's index, and the claims."""
        question = without_the_context(self._question)
        if self._checker:
            check_language(self._checker, "reply", self._reply[self._first :])
            check_language(self._checker, "context", self.context)
        index = index_of(self._passages)
        if not len(index):
            raise InputError("The context has no sentence to check against.", "context")
        found = claims(self._reply, self._spans, last_message(question.prompt) or "", index)
        return question, index, {i: claim for i, claim in enumerate(found) if claim}

    def _measures(
        self, question: Question, index: Index, claimed: dict[int, Claim]
    ) -> Job[dict[int, dict[str, float]]]:
        """Have the model and its probe measure each claim."""
        if not self._member:
            return {}
        self._passes = self._fitting_passes(self._member, question, index, list(claimed.values()))
        self.judged = list(claimed)
        measures = yield from self._passes.measures(self.judged)
        if self.judged and (probe := self._member.probe_of("sentences")):
            logits = probe.bias + (yield from self.hidden_means())
            for i, (logit,) in zip(self.judged, logits, strict=True):
                measures[i]["probe"] = sigmoid(float(logit))
        return measures

    def _fitting_passes(
        self, member: Member, question: Question, index: Index, claimed: list[Claim]
    ) -> gain.Passes:
        """A context that does not fit the model is replaced by the evidence found in it."""
        evidence_counts = _EVIDENCE_FOR_THE_GAIN if self._checker else ()
        for count in evidence_counts:
            try:
                return gain.Passes(member, question, self._reply, self._first, self._spans)
            except TooLongError:
                best = (index.best(claim.statement, count, topic=claim.topic) for claim in claimed)
                evidence = index.text_of({place for places in best for place in places})
                question = question._replace(context=evidence)
        return gain.Passes(member, question, self._reply, self._first, self._spans)

    def _find_talk(self, sentences: list[Sentence], claimed: dict[int, Claim]) -> Job[None]:
        """Ask the model which doubtful sentences make no claim, where no checker can say so."""
        assert self._member
        due = []
        for i, claim in claimed.items():
            evidence = sentences[i].evidence
            is_taken = evidence and entailment.is_taken_from(claim, evidence.text)
            if sentences[i].verdict != "supported" and claim.may_be_talk and not is_taken:
                due.append(i)
        verdicts = yield from talk.by_the_model(self._member, [claimed[i].said for i in due])
        for i, is_talk in zip(due, verdicts, strict=True):
            if is_talk:
                sentences[i] = _as_talk(sentences[i])

    def _of_the_whole(self, sentences: list[Sentence]) -> Estimate:
        """A reply is as good as its weakest sentence."""
        supports = [one.support for one in sentences if one.support is not None]
        lowest = {"support": min(supports)} if supports else {}
        probe = self._member.probe_of("sentences") if self._member else None
        if probe and supports:
            claiming = (one for one in sentences if one.evidence)
            lowest["probe"] = min((one.measures["probe"] for one in claiming), default=1.0)

        # A fragment, such as a rule of dashes, has no words to make a claim with.
        sentences = [x if x.verdict else replace(x, verdict="no_claim") for x in sentences]
        return Estimate(
            status="ok" if supports else "no_answer",
            error=None if supports else "The reply has no sentence to check.",
            measures=lowest,
            seen_by_probe=bool(probe and probe.has_seen(self.context)),
            reply=self._reply,
            sentences=tuple(sentences),
            context_digest=text_digest(" ".join(self.context.split())),
            usage=Usage(self._passes.prompt_tokens, 0) if self._passes else None,
        )


def _as_talk(sentence: Sentence) -> Sentence:
    """Nothing in it lacks support."""
    return replace(sentence, support=1.0, verdict="no_claim", evidence=None)


def _as_checked(sentence: Sentence, claim: Claim, finding: Finding, index: Index) -> Sentence:
    measures = sentence.measures | {"entailment": finding.entailment}
    contradiction = -math.inf
    if finding.contradiction is not None:
        contradiction = measures["contradiction"] = finding.contradiction
    if finding.is_talk:
        return _as_talk(replace(sentence, measures=measures))

    own_gain = None if claim.is_bare else measures.get("gain")
    value = support.joined(own_gain, finding.entailment, contradiction)
    if finding.is_mismatched:
        measures["mismatch"] = 1.0
        value = min(value, support.mismatched(contradiction))
    sentence = replace(sentence, measures=measures, evidence=index.evidence(finding.place))
    return _with_support(sentence, value, finding.is_contradicted)


def _by_its_gain(sentence: Sentence, claim: Claim, index: Index) -> Sentence:
    places = index.best(claim.statement, entailment.SENTENCES, topic=claim.topic)
    sentence = replace(sentence, evidence=index.evidence(places[0]))
    value = support.of_gain(sentence.measures["gain"])
    if not claim.is_denied and mismatch.has_another_amount(claim.stated, places, index):
        sentence = replace(sentence, measures=sentence.measures | {"mismatch": 1.0})
        value = min(value, support.mismatched())
    return _with_support(sentence, value, is_contradicted=False)


def _with_support(sentence: Sentence, value: float, is_contradicted: bool) -> Sentence:
    if value >= LOW_SUPPORT:
        return replace(sentence, support=value, verdict="supported")
    if is_contradicted:
        return replace(sentence, support=value, verdict="contradicted")
    return replace(sentence, support=value, verdict="unsupported")
