"""From paths with short answers to an estimate: vote, score and conclude."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pyuqfast.engine.requests import Job
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.answer.groups import AnswerGroup
from pyuqfast.kinds.answer.model_choices import choose_labels
from pyuqfast.kinds.answer.voting import ballot_of, with_words_kept
from pyuqfast.method.groups import LogprobBounds
from pyuqfast.method.paths import Reasoning
from pyuqfast.method.steps import Method, Scores
from pyuqfast.method.vote import Ballot
from pyuqfast.options import Scoring


def estimate_answer(
    method: Method, groups: Sequence[AnswerGroup], options: Scoring, named: Reasoning | None = None
) -> Job[Estimate]:
    """`groups` are each member's paths. The answer of `named` takes the place of the winner."""
    if options.weighted:  # otherwise the probe waits for the table, which forwards its tokens
        groups = [(yield from groups[0].probed())]
    groups, named = _with_words_kept(groups, named)
    everyone = replace(groups[0], paths=[path for group in groups for path in group.paths])
    ballot = yield from ballot_of(everyone, method.similarity, named, weighted=options.weighted)

    chooses_labels = bool(ballot.labels) and everyone.has_model
    scores = Scores(None, {})
    if ballot.contenders or chooses_labels:
        scores = yield from method.score(groups, ballot, options.measures)
    if chooses_labels and scores.table is not None:
        paths = choose_labels(everyone.paths, everyone.extractor, scores.table[0])
        everyone = replace(everyone, paths=paths)
    everyone = yield from everyone.probed()
    if chooses_labels:  # all labels were candidates, so the vote could wait for the table
        ballot = yield from ballot_of(everyone, method.similarity, named, weighted=options.weighted)

    estimate = yield from method.conclude(everyone, ballot, scores, options.measures)
    if not (ballot.labels and estimate.candidates and scores.table is not None):
        return estimate
    return replace(estimate, expected=(yield from _expected_rating(everyone, ballot, scores.table)))


def _with_words_kept(
    groups: Sequence[AnswerGroup], named: Reasoning | None
) -> tuple[list[AnswerGroup], Reasoning | None]:
    answers, named = with_words_kept([path for group in groups for path in group.paths], named)
    left = iter(answers)
    return [one.with_answers(list(itertools.islice(left, len(one.paths)))) for one in groups], named


def _expected_rating(group: AnswerGroup, ballot: Ballot, table: LogprobBounds) -> Job[float | None]:
    """Average the labels by their probabilities, if all of them are numbers."""
    try:
        ratings = [float(label) for label in ballot.candidates]
    except ValueError:
        return None
    if not all(map(math.isfinite, ratings)):
        return None
    logprobs = yield from group.label_logprobs(ballot, table)
    if logprobs.max() == -math.inf:
        return None
    # These are relative to the likeliest, since all of the probabilities may underflow.
    weights = np.exp(logprobs - logprobs.max()).sum(0)
    return float(weights @ ratings / weights.sum())
