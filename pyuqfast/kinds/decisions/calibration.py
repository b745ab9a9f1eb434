"""What a policy reads of a decision, and the model of options that it fits for each question."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from pyuqfast.calibration.confidence import PART_TERM, Features, logit
from pyuqfast.calibration.graded import Graded
from pyuqfast.calibration.parts import PartModel, Parts
from pyuqfast.errors import OtherRequestError
from pyuqfast.estimate import Decision, Estimate, with_parts
from pyuqfast.kinds.decisions.option_model import OptionModel
from pyuqfast.kinds.decisions.probabilities import with_probabilities
from pyuqfast.kinds.decisions.questions import digest_of_set
from pyuqfast.records.results import Result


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

    def revised(self, part: Decision) -> Decision | None:
        models = self.questions.get(part.question_digest)
        return with_probabilities(part, models.tested.probabilities(part)) if models else None

    def may_pass(self, part: Decision) -> bool:
        """No record has shown that the model is ever right about an option that none had."""
        chosen = list(part.probabilities).index(part.value)
        return chosen not in self.questions[part.question_digest].tested.unseen

    def best_guess(self, part: Decision) -> Decision:
        model = self.questions[part.question_digest].final
        return with_probabilities(part, model.probabilities(part))

    def as_stored(self) -> dict[str, Any]:
        """An empty list that an earlier release did not have is left out, as it was there."""

        def without_empty(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                name: x for name, x in fields if x or name not in ("unseen", "ungraded_questions")
            }

        return asdict(self, dict_factory=without_empty)


class DecisionParts(Parts):
    noun = "decisions"
    feature_names = ("logit_probability", "logit_lead")
    settings_of_the_whole = ("questions",)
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
        if not result.grades:
            return result
        decisions = result.estimate.decisions
        grades = {name: decisions[name].value == gold for name, gold in result.gold.items()}
        return replace(result, grades=grades, correct=all(grades.values()))

    def stored_model(self, stored: Mapping[str, Any]) -> PartModel | None:
        if stored.get("questions") is None:
            return None
        return TypeAdapter(FittedQuestions).validate_python(stored)

    def learn(self, halves: list[list[Graded]]) -> tuple[list[list[Graded]], PartModel]:
        """Fit each question's model on the first half, and decide both halves again with it."""
        by_order = not halves[0][0].estimate.settings.get("n_paths")
        models = {}
        decisions = defaultdict[tuple[int, int], dict[str, Decision]](dict)
        grades = defaultdict[tuple[int, int], dict[str, bool]](dict)
        for digest, cases in _cases_by_question(halves).items():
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
        return regraded, FittedQuestions(models, sorted(asked - models.keys()))


class _Case(NamedTuple):
    """A graded decision."""

    half: int
    record: int  # its number in that half
    name: str  # of its question
    decision: Decision
    gold: int | None  # the right option's index, or None if the right answer is no option
    is_repeat: bool


def _cases_by_question(halves: list[list[Graded]]) -> dict[str, list[_Case]]:
    cases = defaultdict[str, list[_Case]](list)
    for half, records in enumerate(halves):
        for record, one in enumerate(records):
            decisions = one.estimate.decisions
            golds = one.grades
            if not (isinstance(golds, Mapping) and golds.keys() <= decisions.keys()):
                message = "For decisions, correct must hold a dict of the right value of each."
                raise TypeError(message)
            for name, gold in golds.items():
                if gold is None or gold != gold:  # pandas has NaN for a blank cell
                    continue
                decision = decisions[name]
                index = _index_of(gold, decision, name)
                case = _Case(half, record, name, decision, index, one.is_repeat)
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
        known[case[:3]] if case[:3] in known else tested.probabilities(case.decision)
        for case in cases
    ]
    return QuestionModels(tested, final), probabilities


def _model_of(cases: list[_Case], example: Decision, by_order: bool) -> tuple[OptionModel, Any]:
    if not cases:
        return OptionModel(1.0, [0.0] * len(example.probabilities), []), []
    golds = [case.gold or 0 for case in cases]
    return OptionModel.fit([case.decision for case in cases], golds, by_order=by_order)


def _warn_of_unseen(example: _Case, cases: list[_Case], tested: OptionModel) -> None:
    counts = Counter(case.gold for case in cases)
    names = [example.decision.name_of(value) for value in example.decision.probabilities]
    if listed := ", ".join(f"{names[i]!r} ({counts[i]})" for i in tested.unseen):
        warnings.warn(
            f"Too few graded records have these options of `{example.name}`, so the policy "
            f"abstains where it decides for one: {listed:.500}.",
            stacklevel=1,
        )
