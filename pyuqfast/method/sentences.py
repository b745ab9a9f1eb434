"""A long reply. Each sentence gets a gain from the model, and a reading by the checker."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from pyuqfast import config
from pyuqfast.errors import InputError
from pyuqfast.estimate import LOW_SUPPORT, Estimate, Sentence, Usage
from pyuqfast.measures import support
from pyuqfast.measures.statistics import sigmoid
from pyuqfast.method import entailment, gain
from pyuqfast.method.claims import Claim, claims
from pyuqfast.method.entailment import Checker, Finding
from pyuqfast.method.evidence import Index, index_of
from pyuqfast.method.member import Member
from pyuqfast.method.render import Question, last_message
from pyuqfast.method.together import in_a_thread
from pyuqfast.parsing.segments import sentence_spans
from pyuqfast.parsing.thoughts import Thoughts
from pyuqfast.runtime.requests import Job

_LEAST_TOKENS = 4  # the gain of a shorter fragment means nothing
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
        self._member, self._checker, self._passages, self._reply = (
            member,
            checker,
            (*passages,),
            reply,
        )
        self._question, self.context = question, str(question.context)
        first = Thoughts(
            member.extractor.thoughts.families if member else Thoughts().families
        ).leading(reply)[1]
        self._first = first = len(reply) if first is None else first
        self._spans = [(first + start, first + end) for start, end in sentence_spans(reply[first:])]
        self._passes: gain.Passes | None = None
        self.judged: list[int] = []  # the sentences that have a gain

    def _searched(self) -> tuple[Question, Index, list[Claim | None]]:
        question = gain.without_the_context(self._question)
        if self._checker:
            entailment.check_language(self._checker, "reply", self._reply[self._first :])
            entailment.check_language(self._checker, "context", self.context)
        sentences = [self._reply[start:end] for start, end in self._spans]
        return (
            question,
            index_of(self._passages),
            claims(sentences, last_message(question.prompt) or ""),
        )

    def _fitting_passes(
        self, member: Member, question: Question, index: Index, said: list[Claim]
    ) -> gain.Passes:
        """A context that does not fit the model is replaced by the evidence found in it."""
        counts = [None, *_EVIDENCE_FOR_THE_GAIN] if self._checker else [None]
        for count in counts:
            if count:
                places = {place for claim in said for place in index.best(claim, count)}
                question = question._replace(context=index.text_of(places))
            try:
                return gain.Passes(member, question, self._reply, self._first, self._spans)
            except InputError as error:
                if count == counts[-1] or "the model's context is" not in str(error):
                    raise
        raise AssertionError

    def hidden_means(self) -> Job[Any]:
        assert self._passes
        return self._passes.hidden_means(self.judged)

    def estimate(self) -> Job[Estimate]:
        is_quick = len(self.context) + len(self._reply) < _QUICK_CHARACTERS
        question, index, said = (
            self._searched() if is_quick else (yield from in_a_thread(self._searched))
        )
        claimed = {i: claim for i, claim in enumerate(said) if claim and claim.statement.strip()}
        measures, probe = (
            dict[int, dict[str, float]](),
            self._member and self._member.probe_of("sentences"),
        )
        if self._member:
            self._passes = self._fitting_passes(self._member, question, index, [*claimed.values()])
            self.judged = [
                i
                for i, (start, end) in enumerate(self._spans)
                if (self._checker and i in claimed)
                or (
                    self._passes.size(i) >= _LEAST_TOKENS
                    and any(map(str.isalnum, self._reply[start:end]))
                )
            ]
            measures = yield from self._passes.measures(self.judged)
            logits = probe.bias + (yield from self.hidden_means()) if probe and self.judged else ()
            for i, (logit,) in zip(self.judged, logits, strict=False):
                measures[i]["probe"] = sigmoid(float(logit))
        found: dict[int, Finding] = {}
        if self._checker and claimed:
            work = partial(entailment.findings, self._checker, index, [*claimed.values()])
            found = dict(zip(claimed, (yield from in_a_thread(work)), strict=True))
        sentences = tuple(
            Sentence(
                text=self._reply[start:end],
                start=start,
                end=end,
                **self._judgement(
                    claimed.get(i), measures.get(i, {}), found.get(i), index, end - start
                ),
            )
            for i, (start, end) in enumerate(self._spans)
        )
        # A reply is as good as its weakest sentence.
        each = [{"support": x.support} | x.measures for x in sentences if x.support is not None]
        claiming = [
            x.measures for x in sentences if x.verdict != "no_claim" and "probe" in x.measures
        ]
        lowest = {"support": min(x["support"] for x in each)} if each else {}
        lowest |= (
            {"probe": min((x["probe"] for x in claiming), default=1.0)} if probe and each else {}
        )
        return Estimate(
            status="ok" if each else "no_answer",
            error=None if each else "The reply has no sentence to check.",
            measures=lowest,
            seen_by_probe=bool(probe and probe.has_seen(self.context)),
            reply=self._reply,
            sentences=sentences,
            context_digest=config.digest(" ".join(self.context.split())),
            usage=Usage(self._passes.prompt_tokens, 0) if self._passes else None,
        )

    def _judgement(
        self,
        claim: Claim | None,
        measures: dict[str, float],
        found: Finding | None,
        index: Index,
        length: int,
    ) -> dict[str, Any]:
        if claim is None:  # nothing in it lacks support. A fragment has no number at all.
            has_number = measures or (not self._member and length > 4 * _LEAST_TOKENS)
            return {
                "verdict": "no_claim",
                "support": 1.0 if has_number else None,
                "measures": measures,
            }
        if found is None:
            if not measures:
                return {}
            value, evidence = (
                support.of_gain(measures["gain"]),
                index.evidence(index.best(claim, 1)[0]),
            )
            verdict = "supported" if value >= LOW_SUPPORT else "unsupported"
            return {
                "support": value,
                "verdict": verdict,
                "evidence": evidence,
                "measures": measures,
            }
        entailed = support.MISCITED if found.is_miscited else found.entailment
        measures = measures | {"entailment": entailed, "contradiction": found.contradiction}
        has_gain = not (claim.is_bare or found.is_miscited)
        value = support.joined(
            measures.get("gain") if has_gain else None, entailed, found.contradiction
        )
        is_contradicted = found.contradiction > math.log(0.5)
        verdict = (
            "supported"
            if value >= LOW_SUPPORT
            else "contradicted"
            if is_contradicted
            else "unsupported"
        )
        return {
            "support": value,
            "verdict": verdict,
            "evidence": found.evidence,
            "measures": measures,
        }
