"""What a policy reads of a decision, and the model of options that it fits for each question."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from pyuqfast.calibration.confidence import PART_TERM, Features, logit
from pyuqfast.calibration.graded import Graded
from pyuqfast.calibration.guarantee import least_records
from pyuqfast.calibration.parts import PartModel, Parts
from pyuqfast.errors import OtherRequestError
from pyuqfast.estimate import Decision, Estimate, with_parts
from pyuqfast.kinds.decisions.each_option import limit_of, rules_out_the_others
from pyuqfast.kinds.decisions.embeddings import embedding_of
from pyuqfast.kinds.decisions.familiarity import Familiarity
from pyuqfast.kinds.decisions.grader import DecisionGrader
from pyuqfast.kinds.decisions.option_model import OptionModel
from pyuqfast.kinds.decisions.probabilities import Array, with_probabilities
from pyuqfast.kinds.decisions.questions import digest_of_set
from pyuqfast.records.results import Result

_ALWAYS_STORED = ("questions", "scale", "offsets", "weights")


@dataclass(frozen=True)
class QuestionModels:
    """The guarantee was tested on a fit to half of the records, so that makes every decision which
    passes. One that does not pass gets the best guess, from a fit to all of them."""

    tested: OptionModel
    final: OptionModel


@dataclass(frozen=True)
class FittedQuestions(PartModel):
    questions: dict[str, QuestionModels]  # by their digests
    ungraded_questions: list[str] = field(default_factory=list)  # that the graded records asked too
    familiar: Familiarity | None = None  # if it was fitted with an embedder
    limits: dict[str, list[float]] = field(default_factory=dict)  # with `each_option`, by question

    def check(self, estimate: Estimate, fitted_with: Mapping[str, Any]) -> None:
        digests = {name: one.question_digest for name, one in estimate.decisions.items()}
        self.check_questions(digests, fitted_with)

    def check_questions(self, digests: Mapping[str, str], fitted_with: Mapping[str, Any]) -> None:
        """Refuse a question that the graded records did not ask. `digests` are by name."""
        if fitted_with.get("questions") == digest_of_set(digests.values()):
            return
        for name, digest in digests.items():
            if digest not in self.questions and digest not in self.ungraded_questions:
                raise OtherRequestError(
                    f"The policy was not fitted on the question `{name}` in these words and with "
                    "these options: use the same, or calibrate again.",
                    "questions",
                )

    def _embedding(self, estimate: Estimate) -> Array | None:
        return embedding_of(estimate) if self.familiar else None

    def revised(self, part: Decision, estimate: Estimate) -> Decision | None:
        if not (models := self.questions.get(part.question_digest)):
            return None
        return with_probabilities(
            part, models.tested.probabilities(part, self._embedding(estimate))
        )

    def may_pass(self, part: Decision) -> bool:
        """No record has shown that the model is ever right about an option that none had."""
        chosen = list(part.probabilities).index(part.value)
        if chosen in self.questions[part.question_digest].tested.unseen:
            return False
        limits = self.limits.get(part.question_digest)
        return not limits or rules_out_the_others(part, limits)

    def best_guess(self, part: Decision, estimate: Estimate) -> Decision:
        model = self.questions[part.question_digest].final
        return with_probabilities(part, model.probabilities(part, self._embedding(estimate)))

    def distance(self, estimate: Estimate) -> float | None:
        return self.familiar.distance(embedding_of(estimate)) if self.familiar else None

    def usual_distances(self) -> list[float]:
        return self.familiar.usual if self.familiar else []

    def familiarity(self, estimate: Estimate) -> float | None:
        return self.familiar.of(self.distance(estimate) or 0.0) if self.familiar else None

    def as_stored(self) -> dict[str, Any]:
        """An empty field that an earlier release did not have is left out, as it was there."""

        def without_empty(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: x for name, x in fields if x or name in _ALWAYS_STORED}

        return asdict(self, dict_factory=without_empty)


class DecisionParts(Parts):
    noun = "decisions"
    feature_names = ("logit_probability", "logit_lead")
    settings_of_the_whole = ("questions",)
    optional_settings = ("embedder", "embedder_digest")
    needs_every_grade = False
    grouped_by = None  # its view has a section for each question

    def features(self, part: Decision, name: Any) -> Features:
        first, second, *_ = sorted(part.probabilities.values(), reverse=True)
        return {
            "logit_probability": logit(first),
            "logit_lead": logit(first / (first + second)),
            PART_TERM + part.question_digest: 1.0,
        }

    def stratum(self, part: Decision) -> str:
        return part.question_digest

    def truth_of(self, result: Result) -> Any:
        """A policy needs the right values, and not only whether the decisions were right."""
        return result.gold if result.grades else None

    def regraded(self, result: Result) -> Result:
        return DecisionGrader().graded(result, result.gold) if result.grades else result

    def signs(self, estimate: Estimate) -> dict[tuple[str, str], bool]:
        """Only a decision that passes counts for its option, since the others are best guesses."""
        signs = {}
        for name, decision in estimate.decisions.items():
            for number, value in enumerate(decision.probabilities):
                sign = f"{decision.question_digest} {number}", f"{name}: {decision.name_of(value)}"
                signs[sign] = value == decision.value and not decision.abstain
        return signs

    def bounding_each_option(
        self, model: PartModel, halves: list[list[Graded]], risk: float
    ) -> PartModel:
        assert isinstance(model, FittedQuestions)
        by_question = _cases_by_question(halves, has_embeddings=False)
        limits = {digest: _limits(cases, risk) for digest, cases in by_question.items()}
        return replace(model, limits=limits)

    def stored_model(self, stored: Mapping[str, Any]) -> PartModel | None:
        if stored.get("questions") is None:
            return None
        return TypeAdapter(FittedQuestions).validate_python(stored)

    def learn(self, halves: list[list[Graded]]) -> tuple[list[list[Graded]], PartModel]:
        """Fit each question's model on the first half, and decide both halves again with it."""
        by_order = not halves[0][0].estimate.settings.get("n_paths")
        has_embeddings = all(one.estimate.embedding for half in halves for one in half)
        models = {}
        decisions = defaultdict[tuple[int, int], dict[str, Decision]](dict)
        grades = defaultdict[tuple[int, int], dict[str, bool]](dict)
        for digest, cases in _cases_by_question(halves, has_embeddings).items():
            models[digest], probabilities = _fit(cases, by_order)
            for case, shares in zip(cases, probabilities, strict=True):
                record = case.half, case.record
                decisions[record][case.name] = with_probabilities(case.decision, shares)
                grades[record][case.name] = int(shares.argmax()) == case.gold

        regraded: list[list[Graded]] = [[], []]
        asked = set()
        for half, records in enumerate(halves):
            for number, one in enumerate(records):
                estimate = with_parts(one.estimate, decisions[half, number])
                regraded[half].append(one._replace(estimate=estimate, grades=grades[half, number]))
                asked |= {decision.question_digest for decision in estimate.decisions.values()}

        familiar = None
        if has_embeddings:
            distinct = (
                [embedding_of(x.estimate) for x in half if not x.is_repeat] for half in halves
            )
            first, held_out = map(np.array, distinct)
            familiar = Familiarity.fit(first, held_out, _distance_from_options(halves[0]))
        return regraded, FittedQuestions(models, sorted(asked - models.keys()), familiar)


def _distance_from_options(records: list[Graded]) -> float:
    """Most options have little to do with an input. One that has no text has a similarity of 0."""
    decisions = (one for record in records for one in record.estimate.decisions.values())
    similarities = [x for decision in decisions for x in decision.similarities if x]
    return 1 - float(np.median(similarities or [1.0]))


class _Case(NamedTuple):
    """A graded decision."""

    half: int
    record: int  # its number in that half
    name: str  # of its question
    decision: Decision
    gold: int | None  # the right option's index, or None if the right answer is no option
    is_repeat: bool
    embedding: Array | None


def _cases_by_question(halves: list[list[Graded]], has_embeddings: bool) -> dict[str, list[_Case]]:
    cases = defaultdict[str, list[_Case]](list)
    for half, records in enumerate(halves):
        for record, one in enumerate(records):
            decisions = one.estimate.decisions
            golds = one.grades
            embedding = embedding_of(one.estimate) if has_embeddings else None
            if not (isinstance(golds, Mapping) and golds.keys() <= decisions.keys()):
                message = "For decisions, correct must hold a dict of the right value of each."
                raise TypeError(message)
            for name, gold in golds.items():
                if gold is None or gold != gold:  # pandas has NaN for a blank cell
                    continue
                decision = decisions[name]
                index = _index_of(gold, decision, name)
                case = _Case(half, record, name, decision, index, one.is_repeat, embedding)
                cases[decision.question_digest].append(case)
    return cases


def _index_of(gold: Any, decision: Decision, name: str) -> int | None:
    gold = gold.item() if hasattr(gold, "item") else gold
    values = list(decision.probabilities)
    if gold in values and isinstance(gold, bool) == (decision.type == "noul"):
        return values.index(gold)
    if gold in decision.levels:
        return decision.levels.index(gold)
    if decision.type == "noul" and gold in (0, 1):
        return values.index(gold)
    if isinstance(gold, str):
        return None
    hint = " A score's value is its level's index, from 0." if decision.type == "score" else ""
    raise ValueError(
        f"For decisions, correct holds right values, and {gold!r:.80} is none of `{name}`.{hint}"
    )


def _fit(cases: list[_Case], by_order: bool) -> tuple[QuestionModels, list[Any]]:
    """Fit one question's models, and give each case probabilities from a fit that left it out."""
    example = cases[0]
    if outside := sum(case.gold is None for case in cases):
        warnings.warn(
            f"{outside:,} of the {len(cases):,} gold answers of `{example.name}` are none of its "
            "options, so those decisions count as wrong.",
            stacklevel=1,
        )

    usable = [case for case in cases if case.gold is not None and not case.is_repeat]
    first = [case for case in usable if case.half == 0]
    tested, from_folds = _model_of(first, example.decision, by_order)
    final, _ = _model_of(usable, example.decision, by_order)
    _warn_of_unseen(example, usable, tested)

    known = {case[:3]: shares for case, shares in zip(first, from_folds, strict=True)}
    probabilities = [
        known[case[:3]]
        if case[:3] in known
        else tested.probabilities(case.decision, case.embedding)
        for case in cases
    ]
    return QuestionModels(tested, final), probabilities


def _model_of(cases: list[_Case], example: Decision, by_order: bool) -> tuple[OptionModel, Any]:
    if not cases:
        return OptionModel(1.0, [0.0] * len(example.probabilities), []), []
    golds = [case.gold or 0 for case in cases]
    embeddings = None if cases[0].embedding is None else np.array([x.embedding for x in cases])
    return OptionModel.fit([case.decision for case in cases], embeddings, golds, by_order=by_order)


def _limits(cases: list[_Case], risk: float) -> list[float]:
    example = cases[0].decision
    limits = []
    unproven = []
    for option, value in enumerate(example.probabilities):
        records = [(case.decision, case.is_repeat) for case in cases if case.gold == option]
        limits.append(limit_of(option, records, risk))
        if not limits[-1]:
            count = sum(not is_repeat for _, is_repeat in records)
            unproven.append(f"{example.name_of(value)!r} ({count})")
    if unproven:
        warnings.warn(
            f"A bound on an option's misses takes {least_records(risk)} of its records, and these "
            f"options of `{cases[0].name}` have fewer: {', '.join(unproven):.500}. The policy "
            "abstains wherever it would rule one of them out.",
            stacklevel=1,
        )
    return limits


def _warn_of_unseen(example: _Case, cases: list[_Case], tested: OptionModel) -> None:
    counts = Counter(case.gold for case in cases)
    names = [example.decision.name_of(value) for value in example.decision.probabilities]
    if listed := ", ".join(f"{names[i]!r} ({counts[i]})" for i in tested.unseen):
        warnings.warn(
            f"Too few graded records have these options of `{example.name}`, so the policy "
            f"abstains where it decides for one: {listed:.500}.",
            stacklevel=1,
        )
