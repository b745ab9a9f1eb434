"""Learns from graded decisions which option is right: a multinomial regression for a question."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from pyuqfast.calibration.regression import Scores, fit_softmax
from pyuqfast.estimate import Decision
from pyuqfast.kinds.decisions.embeddings import packed, unpacked
from pyuqfast.kinds.decisions.probabilities import Array, normalised, unfitted

_FLOOR = -30.0  # of a log-probability, so that one extreme value cannot decide a fit
_FOLDS = 5
# The weights of an option with fewer would be one input's embedding, which can give away its text.
_LEAST_RECORDS = 2
_MOST_READINGS = 1024  # orders times options, beyond which the orders are averaged
# Records that never have an option show only where it is wrong. So such options are made less
# likely only as far as it takes for them to win in no more than this share of those records.
_WINS_OF_UNSEEN = 0.05
_STANDARD_ERRORS = 1.5  # by which a richer form must beat the first on held-out records


class _Form(NamedTuple):
    """The penalties on each kind of weight. None leaves those weights out."""

    offsets: float | None = None  # one for each option
    pairs: float | None = None  # one for each pair of options
    embedding: float | None = None  # one for each option and each number of the embedding
    # The usual scales of the log-probabilities and the similarities, and their prior's precision.
    scales: tuple[float, float, float] = (1.0, 1.0, 1.0)


# From simple to rich. The first changes no answer, and only how sure it is.
_FORMS = _Form(), _Form(0.3), _Form(0.1, 30.0), _Form(0.1, 3.0), _Form(0.1, 0.3)
# In the first of these the embedding leads, as suits a small model. In the last, the model does.
_FORMS_WITH_AN_EMBEDDING = (
    _Form(10.0, None, 0.005, (0.25, 12.0, 20.0)),
    _Form(0.1, 3.0, 0.01, (0.5, 8.0, 1.0)),
    _Form(0.3, None, 0.1, (1.0, 2.0, 1.0)),
)


class _Inputs(NamedTuple):
    """What a model reads of some decisions. With no embedder, the last two have no columns."""

    logs: Array  # of the options' mean probabilities
    readings: Array  # which the weights of pairs read
    similarities: Array
    embeddings: Array

    @classmethod
    def of(
        cls, decisions: Sequence[Decision], embeddings: Array | None, by_order: bool
    ) -> "_Inputs":
        """Each order errs in its own way, so it is read apart. Paths are averaged."""
        table = np.maximum(normalised([one.logprobs for one in decisions]), _FLOOR)
        table -= table.mean(2, keepdims=True)
        logs = np.log(np.maximum([*map(unfitted, decisions)], np.exp(_FLOOR)))
        readings = table.reshape(len(table), -1) if by_order else table.mean(1)
        if embeddings is None:
            return cls(logs, readings, logs[:, :0], logs[:, :0])
        return cls(logs, readings, np.array([one.similarities for one in decisions]), embeddings)

    def rows(self, chosen: Any) -> "_Inputs":
        return _Inputs(*(table[chosen] for table in self))


@dataclass(frozen=True)
class OptionModel:
    """An option's logit is ``scale * log p + offset + weights @ (all the log-probabilities)``.

    With an embedder it also has a term for the option's similarity, and one for the embedding.
    """

    scale: float
    offsets: list[float]
    weights: list[list[float]]  # or empty
    # The options that no graded record had. Each keeps its lead over the best of the others.
    unseen: list[int] = field(default_factory=list)
    similarity_scale: float = 0.0
    embedding_weights: str = ""  # [size, options], packed

    def probabilities(self, decision: Decision, embedding: Array | None) -> Array:
        by_order = len(self.weights) > len(self.offsets)
        embeddings = None if embedding is None else embedding[None]
        return np.exp(self.logprobs_of(_Inputs.of([decision], embeddings, by_order))[0])

    def logprobs_of(self, inputs: _Inputs) -> Array:
        logs = inputs.logs
        logits = self.scale * logs + self.offsets
        if self.weights:
            logits += inputs.readings @ np.array(self.weights)
        if self.embedding_weights:
            logits += self.similarity_scale * inputs.similarities
            logits += inputs.embeddings @ unpacked(self.embedding_weights).reshape(
                -1, logs.shape[1]
            )
        if self.unseen:
            best_seen = np.delete(logits, self.unseen, axis=1).max(1, keepdims=True)
            leads = self.leads(inputs, self.unseen) + np.array(self.offsets)[self.unseen]
            logits[:, self.unseen] = best_seen + self.scale * leads
        return normalised(logits)

    def leads(self, inputs: _Inputs, options: list[int]) -> Array:
        """Say how far each of these options leads the best other, by what needs no record."""
        logs = inputs.logs
        if self.similarity_scale:
            logs = logs + self.similarity_scale / self.scale * inputs.similarities
        return logs[:, options] - np.delete(logs, options, axis=1).max(1, keepdims=True)

    @classmethod
    def fit(
        cls,
        decisions: Sequence[Decision],
        embeddings: Array | None,
        golds: Sequence[int],
        *,
        by_order: bool,
    ) -> tuple[Self, Array]:
        """Fit the model, and give each decision probabilities from a fit that did not see it."""
        by_order = by_order and np.size(decisions[0].logprobs) <= _MOST_READINGS
        inputs = _Inputs.of(decisions, embeddings, by_order)
        right = np.array(golds)
        rows = np.arange(len(right))
        folds = rows % _FOLDS
        held_out = []
        forms = [*_FORMS, *(() if embeddings is None else _FORMS_WITH_AN_EMBEDDING)]
        forms = forms if len(right) >= 2 * _FOLDS else forms[:1]
        for form in forms:
            found = np.empty_like(inputs.logs)
            held_out.append(found)
            for fold in np.unique(folds):
                rest = folds != fold
                fitted = cls._fit(inputs.rows(rest), right[rest], form)
                found[~rest] = fitted.logprobs_of(inputs.rows(~rest))

        def gain(number: int, over: int = 0) -> float:
            found = held_out[number]
            gains = (found - held_out[over])[rows, right]
            harms = np.mean(found.argmax(1) == right) < np.mean(held_out[over].argmax(1) == right)
            is_clear = gains.mean() > _STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
            return float(gains.mean()) if is_clear and not harms else 0.0

        # The forms with an embedding differ little, so the first stands unless it is beaten.
        plain = [number for number, form in enumerate(forms) if not form.embedding]
        others = [number for number, form in enumerate(forms) if form.embedding]
        others.sort(key=lambda number: -gain(number, over=len(plain)))
        best = max(plain + others[:1], key=gain)
        return cls._fit(inputs, right, forms[best]), np.exp(held_out[best])

    @classmethod
    def _fit(cls, inputs: _Inputs, right: Any, form: _Form) -> Self:
        size = inputs.logs.shape[1]
        if not len(right):
            return cls(1.0, [0.0] * size, [])
        seen, places = np.unique(right, return_inverse=True)
        similarities = inputs.similarities[:, seen] if form.embedding else inputs.similarities
        of_seen = inputs._replace(logs=inputs.logs[:, seen], similarities=similarities)
        model = cls._regression(of_seen, places, form)

        def widened(table: Any) -> Array:
            """Give the unseen options columns of 0."""
            among_seen = np.reshape(table, (-1, len(seen)))
            wide = np.zeros((len(among_seen), size))
            wide[:, seen] = among_seen
            return wide

        (offsets,) = widened(model.offsets)
        unseen = np.setdiff1d(np.arange(size), seen).tolist()
        if unseen:
            level = 1 - _WINS_OF_UNSEEN / len(unseen)
            excess = np.quantile(model.leads(inputs, unseen), level, axis=0, method="higher")
            offsets[unseen] = np.minimum(-excess, 0)
        return replace(
            model,
            offsets=offsets.tolist(),
            weights=widened(model.weights).tolist(),
            unseen=unseen,
            embedding_weights=packed(widened(unpacked(model.embedding_weights))),
        )

    @classmethod
    def _regression(cls, inputs: _Inputs, right: Any, form: _Form) -> Self:
        """The inputs are centred for the fit, and the offsets then take in their centres."""
        size = inputs.logs.shape[1]
        readings = inputs.readings[:, : None if form.pairs else 0]
        embeddings = inputs.embeddings[:, : None if form.embedding else 0]
        pairs = readings.shape[1]
        numbers = np.c_[readings, embeddings]
        centre = numbers.mean(0)
        # An embedding is scaled in place of its penalty, which makes the fit much quicker.
        of_embeddings = np.full(embeddings.shape[1], np.sqrt(form.embedding or 1))
        spread = np.r_[readings.std(0) + 0.1, of_embeddings]
        table = np.c_[np.ones(len(right)), (numbers - centre) / spread]
        penalties = np.r_[form.offsets or 1, [form.pairs] * pairs, np.ones(len(of_embeddings))]

        is_free = np.ones((len(penalties), size), bool)
        is_free[0] = bool(form.offsets)
        is_free[1 + pairs :] = np.bincount(right, minlength=size) >= _LEAST_RECORDS
        of_logs, of_similarities, precision = form.scales
        scores = [Scores(inputs.logs, of_logs, precision)]
        if form.embedding:
            usual = inputs.similarities.mean(0)
            scores.append(Scores(inputs.similarities - usual, of_similarities, precision))
        fit = fit_softmax(table, right, penalties, scores=scores, is_free=is_free, tolerance=1e-6)

        weights = fit.weights[1:] / spread[:, None]
        offsets = fit.weights[0] - centre @ weights
        model = cls(fit.scales[0], offsets.tolist(), weights[:pairs].tolist())
        if not form.embedding:
            return model
        return replace(
            model,
            offsets=(offsets - fit.scales[1] * usual).tolist(),
            similarity_scale=fit.scales[1],
            embedding_weights=packed(weights[pairs:]),
        )
