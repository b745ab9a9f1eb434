"""The figures that `pyuqfast eval` does not give.

Each is an array: its value on the questions, and then on each bootstrap resample of them.
"""

import numpy as np
from sklearn.model_selection import RepeatedKFold

from benchmarks.study.questions import Questions
from pyuqfast.calibration.evaluation.comparison import RESAMPLES
from pyuqfast.calibration.fitting import confidence_of
from pyuqfast.calibration.metrics import Array, Ranking, ece_interval

_FOLDS, _SHUFFLES = 5, 10


def resampled(size: int) -> Array:
    """[1 + resamples, size]: how often each question is counted."""
    draws = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), RESAMPLES)
    return np.vstack([np.ones(size), draws])


def _wins(scores: Array) -> Array:
    """Entry (i, j) is 1 if i ranks above j, and a half if they tie."""
    return (1 + np.sign(scores[:, None] - scores)) / 2


def _share_won(wins: Array, pairs: Array, correct: Array) -> Array:
    """Among the pairs of a right answer and a wrong one; NaN where there is none."""
    counts = resampled(len(correct))
    right, wrong = counts * correct, counts * (1 - correct)
    with np.errstate(invalid="ignore"):
        return (right @ wins * wrong).sum(1) / (right @ pairs * wrong).sum(1)


def auroc(scores: Array, correct: Array) -> Array:
    return _share_won(_wins(scores), np.ones((len(scores), len(scores))), correct)


class HeldOut:
    """A policy's confidences, each from a fit on the other four fifths, over several shuffles.

    Only confidences from one fit are ranked against each other. A fit that was spared many right
    answers is lower throughout, so ranking across fits would understate every one of them.
    """

    def __init__(self, questions: Questions, size: int) -> None:
        estimates = [result.estimate for result in questions.results[size]]
        self._correct, votes = questions.correct(size), questions.field(size, "vote_share")
        answered = np.array([estimate.status == "ok" for estimate in estimates])
        self._confidences = np.zeros((_SHUFFLES, len(questions)))
        wins, pairs = np.zeros((2, len(questions), len(questions)))
        splits = RepeatedKFold(n_splits=_FOLDS, n_repeats=_SHUFFLES, random_state=0)
        for number, (fitted, held_out) in enumerate(splits.split(estimates)):
            fitted, confidences = fitted[answered[fitted]], self._confidences[number // _FOLDS]
            fit = confidence_of([estimates[i] for i in fitted], self._correct[fitted].tolist())
            for i in held_out[answered[held_out]]:
                confidences[i] = fit(estimates[i])
            wins[np.ix_(held_out, held_out)] += _wins(confidences[held_out])
            pairs[np.ix_(held_out, held_out)] += 1
        self.auroc = _share_won(wins, pairs, self._correct)
        self.gain = self.auroc - _share_won(_wins(votes) * pairs, pairs, self._correct)

    def ece(self) -> tuple[float, list[float]]:
        """The mean over the shuffles: their bins stand side by side, each with its share."""
        shuffles = [Ranking(one, self._correct > 0, probability=True) for one in self._confidences]
        samples = resampled(len(self._correct))
        gaps = np.hstack([[*map(shuffle.gaps, samples)] for shuffle in shuffles]) / _SHUFFLES
        return float(np.abs(gaps[0]).sum()), ece_interval(gaps)

    def ece_if_true(self) -> float:
        """The ECE that so few questions would show on average if the confidences were exact."""
        rng, once = np.random.default_rng(0), np.ones(len(self._correct))
        drawn = (
            Ranking(confidences, rng.random(len(once)) < confidences, probability=True)
            for _ in range(100)
            for confidences in self._confidences
        )
        return float(np.mean([ranking.figures(once)["ece"] for ranking in drawn]))
