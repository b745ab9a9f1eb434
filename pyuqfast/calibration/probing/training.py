"""Fits a probe, with the cross-validation that chooses its layer and judges it."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyuqfast import registry
from pyuqfast.calibration.metrics import Ranking
from pyuqfast.calibration.probing.examples import Example
from pyuqfast.calibration.regression import fit_logistic

Array = NDArray[np.float64]
Numbers = NDArray[np.int64]

_LEAST_QUESTIONS = 20
_LEAST_OF_EACH_KIND = 5  # questions with a right path, and with a wrong one
_FOLDS = 5
_RESAMPLES = 1000
_STRENGTHS = (5e-4, 2e-3, 8e-3)  # the variance of a weight's prior, for four paths a question
_ALIKE = 0.5  # the share of their words that two variants of one story have in common


class Trained(NamedTuple):
    layers: list[int]
    weights: NDArray[np.float32]  # as in `Fitted`
    bias: float
    report: dict[str, Any]


def check_count(questions: int) -> None:
    if questions < _LEAST_QUESTIONS:
        raise ValueError(
            f"{questions} questions are too few for a probe: give at least {_LEAST_QUESTIONS} that "
            "get an answer, and better a few hundred."
        )


def stories(questions: Sequence[str]) -> Numbers:
    """Give each question a number, which its variants share.

    Variants stay in one fold. In different folds they would inflate the held-out score.
    """
    from scipy.sparse.csgraph import connected_components
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.neighbors import radius_neighbors_graph

    distinct, places = np.unique(np.array(questions, object), return_inverse=True)
    words = TfidfVectorizer(token_pattern=r"[^\W\d]+|^", binary=True).fit_transform(distinct)
    for distance in _ALIKE, _ALIKE / 2:  # questions from one template may all be alike
        graph = radius_neighbors_graph(words, distance, metric="cosine")
        numbers = connected_components(graph, directed=False)[1][places]
        if np.bincount(numbers).max() <= len(questions) / 10:
            return numbers
    return places


def folds_of(groups: Numbers, seed: int = 0) -> Numbers:
    return np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % _FOLDS


def _logistic(
    x: NDArray[Any], right: NDArray[Any], strength: float, weights: Any = None
) -> tuple[Array, float]:
    """The penalty is on standardised features, and the result is for raw ones."""
    if right.all() or not right.any():
        return np.zeros(x.shape[1]), float(np.log((right.sum() + 1) / ((~right).sum() + 1)))
    centre = x.mean(0)
    spread = np.maximum(x.std(0), 1e-6)
    slopes, intercept = fit_logistic((x - centre) / spread, right, 1 / strength, weights)
    slopes /= spread
    return slopes, float(intercept - slopes @ centre)


def _held_out(
    x: NDArray[Any], right: NDArray[Any], folds: Numbers, strength: float, weights: Array
) -> Array:
    logits = np.empty(len(x))
    for fold in np.unique(folds):
        own = folds == fold
        slopes, bias = _logistic(x[~own], right[~own], strength, weights[~own])
        logits[own] = x[own] @ slopes + bias
    return logits


def fit(
    examples: Sequence[Example],
    layers: Sequence[int],
    track: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Trained:
    """The examples hold the rows of `layers`. `track` shows the progress through a list."""
    examples = [example for example in examples if example.voted.any()]
    check_count(len(examples))
    for kind, name in (True, "right"), (False, "wrong"):
        if (count := sum(kind in example.right for example in examples)) < _LEAST_OF_EACH_KIND:
            raise ValueError(
                f"Only {count} of {len(examples):,} questions have a {name} path, and a probe "
                f"needs examples of both kinds: give at least {_LEAST_OF_EACH_KIND} of each."
            )
    counts = np.array([len(example.right) for example in examples])
    right = np.concatenate([example.right for example in examples])
    weights = np.repeat(
        4 / np.maximum(counts, 4), counts
    )  # a question counts as four paths at most
    groups = stories([example.question for example in examples])
    if groups.max() + 1 < _FOLDS:
        raise ValueError(f"A probe needs at least {_FOLDS} different questions or contexts.")
    folds = np.repeat(folds_of(groups), counts)

    def features(layer: int) -> NDArray[np.float32]:
        parts = (np.split(example.rows, len(layers), axis=2)[layer] for example in examples)
        return np.concatenate(list(parts)).reshape(len(right), -1)

    choices = list(itertools.product(range(len(layers)), _STRENGTHS))
    logits = np.array([_held_out(features(n), right, folds, c, weights) for n, c in track(choices)])
    starts = np.cumsum(counts) - counts
    voted = np.concatenate([example.voted for example in examples])

    def means(values: NDArray[Any], among: NDArray[Any]) -> Array:
        """Average the values over each question's paths that are `among` those counted."""
        return np.add.reduceat(values * among, starts, -1) / np.add.reduceat(1.0 * among, starts)

    # The paths' values weigh the vote, and the voted answer's value ranks it. Both count alike.
    of_paths = means(_loss(logits, right), np.ones(len(right)))
    losses = of_paths + _loss(means(logits, voted), means(right, voted) > 0)
    # A fold is judged under the choice that the other folds make. Its own would inflate its score.
    picks = np.array([losses[:, folds[starts] != fold].sum(1).argmin() for fold in range(_FOLDS)])
    report = _gain(examples, logits[picks[folds], range(len(right))], groups)

    best = losses.sum(1).argmin()
    layer, strength = choices[best]
    slopes, bias = _logistic(features(layer), right, strength, weights)
    # The penalty shrinks the logits, so they are scaled to be probabilities on held-out paths.
    (scale,), shift = _logistic(logits[best][:, None], right, 1.0, weights)
    scale, shift = (scale, shift) if scale > 0 else _rate_alone(right, weights)
    by_span = (scale * slopes).reshape(examples[0].rows.shape[1], -1).T
    report |= {"layers": [layers[layer]], "penalty": 1 / strength, "paths": len(right)}
    return Trained(
        report["layers"],
        np.ascontiguousarray(by_span, np.float32),
        float(scale * bias + shift),
        report,
    )


def _loss(logits: Array, right: NDArray[Any]) -> Array:
    return np.logaddexp(0, np.where(right, -logits, logits))


def _rate_alone(right: NDArray[Any], weights: Array) -> tuple[float, float]:
    return 0.0, float(np.log(weights[right].sum() / weights[~right].sum()))


def _gain(examples: Sequence[Example], logits: Array, groups: Numbers) -> dict[str, Any]:
    """Compare the AUROC of the probe together with `mean` with that of `mean` alone."""
    own = np.split(logits, np.cumsum([len(example.right) for example in examples])[:-1])
    values = [[some[e.voted].mean(), e.mean] for e, some in zip(examples, own, strict=True)]
    x = np.array(values)
    right = np.array([example.right[example.voted].any() for example in examples])
    both = np.empty(len(x))
    folds = folds_of(groups)
    for own in (folds == fold for fold in np.unique(folds)):
        # A useless probe's held-out logits run against the grades, which must not pass for a gain.
        both[own] = (x[own] - x.mean(0)) @ np.maximum(_logistic(x[~own], right[~own], 1.0)[0], 0)
    size = groups.max() + 1
    draws = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), _RESAMPLES)
    counts = np.vstack([np.ones(size), draws])[:, groups]
    with_probe, alone = (aurocs(scores, right, counts) for scores in (both, x[:, 1]))
    report: dict[str, Any] = {"questions": len(examples)}
    if np.isnan(alone[0]):  # the voted answers are all of one kind
        return report | dict.fromkeys(["auroc", "auroc_of_mean", "gain", "gain_interval"])
    gains = with_probe - alone
    report |= {
        "auroc": float(with_probe[0]),
        "auroc_of_mean": float(alone[0]),
        "gain": float(gains[0]),
    }
    return report | {"gain_interval": np.nanquantile(gains[1:], [0.025, 0.975]).tolist()}


def aurocs(scores: Array, right: NDArray[Any], counts: Array) -> Array:
    """Compute one for each row of `counts`, which says how often each answer is counted."""
    ranking = Ranking(scores, right, probability=False)
    return np.array([ranking.auroc(row) for row in counts])


def verdict(report: dict[str, Any]) -> str:
    lead = f"The probe reads layer {', '.join(map(str, report['layers']))}."
    if report["gain"] is None:
        return f"{lead} Its gain is unknown, since the voted answers are all right or all wrong."
    low, high = report["gain_interval"]
    parts = (registry.find(report.get("parts")) or registry.default()).parts
    plain = f"`{parts.baseline}`"
    figures = (
        f"On {report['questions']:,} held-out {parts.noun}, AUROC is {report['auroc']:.3f} with it "
        f"and {report['auroc_of_mean']:.3f} for {plain} alone: {report['gain']:+.3f} (95%: "
        f"{low:+.3f} to {high:+.3f})."
    )
    return f"{lead} {figures}" + ("" if low > 0 else f" These data show no gain over {plain}.")
