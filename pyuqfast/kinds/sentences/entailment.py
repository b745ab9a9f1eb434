"""Has an NLI model, the checker, read each claim against its best evidence."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from pyuqfast.kinds.sentences import mismatch, talk
from pyuqfast.kinds.sentences.checker import Checker, may_not_understand
from pyuqfast.kinds.sentences.claims import Claim
from pyuqfast.kinds.sentences.evidence import Index, pieces, terms

SENTENCES = 3  # of the context, that a claim is read against if the best one does not entail it
_SURE = math.log(0.9)
_LIKELY = math.log(0.5)
# The shares of a claim's terms from which its best evidence is about the same thing, and from which
# it is nearly the same sentence. An NLI model finds contradictions between unrelated texts too.
_RELATED = 0.25
_NEARLY_THE_SAME = 0.75
_LEAST_COPIED_TERMS = 4
_SOURCE = r"(?:passages?|context|documents?|sources?|text|article|information)"
_ATTRIBUTION = re.compile(
    rf"(?:(?:based on|according to|as \w+ in|in) (?:\w+ ){{0,2}}{_SOURCE}"
    r"[\d, ]*(?:and \d+|provided)?[,:]"
    rf"|(?:the )?{_SOURCE}(?: \d+)? (?:also )?\w+s that) ",
    re.I,
)


class _Reading(NamedTuple):
    """Two log-probabilities. A checker with only two labels gives no contradiction."""

    entailment: float
    contradiction: float | None

    @property
    def is_contradicted(self) -> bool:
        return self.contradiction is not None and self.contradiction > _LIKELY


class Finding(NamedTuple):
    entailment: float
    contradiction: float | None
    place: int  # of its best evidence
    is_mismatched: bool  # its evidence, or the passage that it cites, does not have what it says
    is_talk: bool = False

    @property
    def is_contradicted(self) -> bool:
        return _Reading(self.entailment, self.contradiction).is_contradicted


def findings(checker: Checker, index: Index, claims: Sequence[Claim]) -> list[Finding]:
    claims = _without_attributions(checker, claims)
    found = _read_in_pieces(checker, index, claims, among_cited=False)

    # A fact that is entailed elsewhere must also be in the passage that it cites.
    miscited = [
        i
        for i, claim in enumerate(claims)
        if claim.cited and index.number_of(found[i].place) not in claim.cited
    ]
    again = _read_in_pieces(checker, index, [claims[i] for i in miscited], among_cited=True)
    for i, finding in zip(miscited, again, strict=True):
        if finding.entailment > _LIKELY:
            found[i] = finding
        elif found[i].entailment > _LIKELY:
            found[i] = found[i]._replace(is_mismatched=True)

    due = [i for i, claim in enumerate(claims) if _may_be_talk(claim, found[i], index)]
    verdicts = talk.by_the_checker(checker, [claims[i].said for i in due])
    for i, is_talk in zip(due, verdicts, strict=True):
        found[i] = found[i]._replace(is_talk=is_talk)
    return found


def _shared(statement: str, evidence: str) -> float:
    own = terms(statement)
    return len(own & terms(evidence)) / max(len(own), 1)


def is_taken_from(claim: Claim, evidence: str) -> bool:
    """Whether it has so many of the evidence's words that it cannot be mere talk."""
    is_long = len(terms(claim.said)) >= _LEAST_COPIED_TERMS
    return is_long and _shared(claim.said, evidence) >= _NEARLY_THE_SAME


def _may_be_talk(claim: Claim, finding: Finding, index: Index) -> bool:
    """A contradiction stands, whatever else is thought of the sentence."""
    evidence = index.text_of([finding.place])
    if finding.is_contradicted and _shared(claim.said, evidence) >= _RELATED:
        return False
    is_supported = finding.entailment > _SURE and not (finding.is_mismatched or claim.is_bare)
    return claim.may_be_talk and not (is_supported or is_taken_from(claim, evidence))


def _without_attributions(checker: Checker, claims: Sequence[Claim]) -> list[Claim]:
    """Drop an opening such as "Passage 2 says that", if the checker finds that the rest follows."""
    rests = {}
    for i, claim in enumerate(claims):
        if opening := _ATTRIBUTION.match(claim.statement):
            rest = claim.statement[opening.end() :]
            if checker.fits(claim.statement, rest):
                rests[i] = rest[:1].upper() + rest[1:]

    found = list(claims)
    readings = checker.read([(claims[i].statement, rest) for i, rest in rests.items()])
    for (i, rest), (entailment, _) in zip(rests.items(), readings, strict=True):
        if entailment > _LIKELY:
            found[i] = claims[i]._replace(statement=rest)
    return found


def _read_in_pieces(
    checker: Checker, index: Index, claims: Sequence[Claim], *, among_cited: bool
) -> list[Finding]:
    """A statement that is too long for the checker is as good as its weakest piece."""
    owners = []
    parts = []
    for i, claim in enumerate(claims):
        for start, end in pieces(claim.statement):
            for text in _cut_to_fit(checker, claim.statement[start:end], None):
                owners.append(i)
                parts.append(claim._replace(statement=text))

    found: dict[int, Finding] = {}
    for i, finding in zip(owners, _read(checker, index, parts, among_cited), strict=True):
        found[i] = min(found.get(i, finding), finding, key=_strength)
    return list(found.values())


def _strength(finding: Finding) -> tuple[bool, float]:
    return not (finding.is_contradicted or finding.is_mismatched), finding.entailment


def _cut_to_fit(checker: Checker, text: str, beside: str | None) -> list[str]:
    """Cut a text into overlapping pieces that fit beside another, or else beside their like."""
    if len(text) < 3 or checker.fits(text, text if beside is None else beside):
        return [text]
    length = 2 * len(text) // 3
    return _cut_to_fit(checker, text[:length], beside) + _cut_to_fit(
        checker, text[-length:], beside
    )


def _read(checker: Checker, index: Index, claims: list[Claim], among_cited: bool) -> list[Finding]:
    """Read each claim against its best sentence, and if need be against its best few."""
    places = [_places(index, claim, among_cited) for claim in claims]
    best = [index.text_of(some[:1]) for some in places]
    readings = _readings(checker, best, claims)

    due = []
    for i, (claim, reading) in enumerate(zip(claims, readings, strict=True)):
        is_refuted = (
            reading.is_contradicted and _shared(claim.statement, best[i]) >= _NEARLY_THE_SAME
        )
        if reading.entailment < _SURE and not is_refuted and len(places[i]) > 1:
            due.append(i)
    wider = _readings(checker, [index.text_of(places[i]) for i in due], [claims[i] for i in due])
    for i, reading in zip(due, wider, strict=True):
        readings[i] = max(readings[i], reading, key=lambda one: one.entailment)

    found = []
    for claim, some, reading in zip(claims, places, readings, strict=True):
        if claim.is_denied:
            found.append(_of_a_denial(reading, some[0]))
        else:
            found.append(Finding(*reading, some[0], _is_mismatched(checker, index, claim, some)))
    return found


def _places(index: Index, claim: Claim, among_cited: bool) -> list[int]:
    among = claim.cited if among_cited else ()
    places = index.best(claim.statement, SENTENCES, topic=claim.topic, among=among)
    own = [x for x in places if not mismatch.is_about_another(claim.statement, index.text_of([x]))]
    return own or places


def _readings(checker: Checker, premises: list[str], claims: list[Claim]) -> list[_Reading]:
    """Evidence that is too long is read in pieces, and a contradiction in any of them stands."""
    owners = []
    pairs = []
    for i, (premise, claim) in enumerate(zip(premises, claims, strict=True)):
        for piece in _cut_to_fit(checker, premise, claim.statement):
            owners.append(i)
            pairs.append((piece, claim.statement))

    found: dict[int, _Reading] = {}
    for i, values in zip(owners, checker.read(pairs), strict=True):
        both = found.get(i, _Reading(*values)), _Reading(*values)
        found[i] = max(both, key=lambda one: (one.is_contradicted, one.entailment))
    return list(found.values())


def _of_a_denial(reading: _Reading, place: int) -> Finding:
    """A "No" is supported where the statement is contradicted. Two labels cannot show that."""
    if reading.contradiction is None:
        return Finding(math.log1p(-min(math.exp(reading.entailment), 1 - 1e-6)), None, place, True)
    return Finding(reading.contradiction, reading.entailment, place, False)


def _is_mismatched(checker: Checker, index: Index, claim: Claim, places: list[int]) -> bool:
    evidence = index.text_of(places)
    stated = claim.stated
    if mismatch.has_another_amount(stated, places, index):
        return True
    if not claim.is_bare and mismatch.affirms_what_is_denied(stated, evidence):
        return True
    texts = index.text_of(places[:1]), claim.said
    is_a_copy = _shared(claim.said, evidence) == 1
    return not is_a_copy and any(may_not_understand(checker, text) for text in texts)
