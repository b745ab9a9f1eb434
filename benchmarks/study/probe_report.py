"""The probe's figures. Each comes from a probe that was fitted on other stories."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import expit

from pyuqfast.calibration.fitting import confidence_of
from pyuqfast.calibration.probing import training
from pyuqfast.calibration.probing.examples import candidate_layers
from pyuqfast.method.early_stop import ROUND, WEIGHTED_ROUND, is_settled_by_weight
from pyuqfast.method.vote import weighed

_SHUFFLES = 5
_DEPTHS = {960: 32, 576: 30}  # by hidden size: SmolLM2-360M and 135M


class Stored:
    def __init__(self, folder: Path) -> None:
        self.rows = [pickle.loads(f.read_bytes()) for f in sorted(folder.glob("*.pickle"))]
        self.rows = [row for row in self.rows if row["estimates"][4].answer is not None]
        self.stories = training.stories([row["example"].question for row in self.rows])
        size, rng = self.stories.max() + 1, np.random.default_rng(0)
        draws = rng.multinomial(size, np.full(size, 1 / size), 1000)
        self.counts = np.vstack([np.ones(size), draws])[:, self.stories]
        self.layers = candidate_layers(_DEPTHS[self.rows[0]["example"].rows.shape[2] // 5])
        self.right = np.array([is_right(row, row["estimates"][4].answer) for row in self.rows])

    def fit(self, which=slice(None)):
        """On the first four paths of each question, as `pyuqfast probe` has."""
        examples = []
        for row in np.array(self.rows)[which]:
            example, four = row["example"], row["estimates"][4]
            voted = np.array([p.answer == four.answer for p in four.paths if p.answer is not None])
            rows, right = example.rows[: len(voted)], example.right[: len(voted)]
            examples.append(example._replace(mean=four.mean, rows=rows, right=right, voted=voted))
        return training.fit(examples, self.layers)

    def logits(self, row, probe):
        """Of all its paths; -inf for one with no answer."""
        own = np.split(row["example"].rows, 5, axis=2)[self.layers.index(probe.layers[0])]
        values = iter(probe.bias + np.einsum("psd,ds->p", own, probe.weights))
        return np.array([-np.inf if p.answer is None else next(values) for p in paths_of(row)])

    def held_out(self):
        folds = training.folds_of(self.stories, seed=1)
        probes = [self.fit(folds != fold) for fold in range(5)]
        return [self.logits(row, probes[fold]) for row, fold in zip(self.rows, folds, strict=True)]

    def auroc(self, scores):
        return training.aurocs(np.array(scores), self.right, self.counts)

    def confidence(self, estimates):
        """Its AUROC within each fold of a policy's fit, since two fits differ in their level."""
        total, pairs = np.zeros((2, len(self.counts)))
        for shuffle in range(_SHUFFLES):
            folds = training.folds_of(self.stories, seed=shuffle + 2)
            for own in (folds == fold for fold in range(5)):
                fit = confidence_of(np.array(estimates)[~own], self.right[~own].tolist())
                scores = [[fit(e), e.mean, e.vote_share] for e in np.array(estimates)[own]]
                counts, right = self.counts[:, own], self.right[own]
                weight = (counts @ right) * (counts @ ~right)
                found = [training.aurocs(x, right, counts) for x in np.array(scores).T]
                total, pairs = total + np.nan_to_num(found) * weight, pairs + weight
        return total / pairs

    def average(self, values):
        return self.counts @ np.array(values, float) / self.counts.sum(1)


def paths_of(row):
    return row["estimates"][max(row["estimates"])].paths


def is_right(row, answer):
    answers = [path.answer for path in paths_of(row) if path.answer is not None]
    return any(
        right and own == answer for own, right in zip(answers, row["example"].right, strict=True)
    )


def with_probe(row, logits):
    four = row["estimates"][4]
    paths = tuple(replace(p, probe=expit(x)) for p, x in zip(four.paths, logits, strict=False))
    own = [x for p, x in zip(four.paths, logits, strict=False) if p.answer == four.answer]
    return replace(four, paths=paths, measures={"probe": expit(np.mean(own))})


def weighted_is_right(row, logits, size):
    totals = weighed([path.answer for path in paths_of(row)[:size]], expit(logits[:size]))
    return is_right(row, max(totals, key=totals.get))


def early_stop(row, logits):
    answers = [path.answer for path in paths_of(row)]
    looks = range(ROUND, len(answers) + 1, WEIGHTED_ROUND)
    return next(
        n for n in looks if is_settled_by_weight(answers[:n], expit(logits[:n]), len(answers))
    )


def show(name, values):
    low, high = np.nanquantile(values[1:], [0.025, 0.975])
    print(f"| {name} | {values[0]:.3f} ({low:.3f} to {high:.3f}) |", flush=True)


def figures(stored, logits):
    pairs = list(zip(stored.rows, logits, strict=True))
    estimates = [with_probe(*pair) for pair in pairs]
    show("AUROC of `probe`", stored.auroc([estimate.measures["probe"] for estimate in estimates]))
    for name, some in (
        ("with it", estimates),
        ("without it", [r["estimates"][4] for r in stored.rows]),
    ):
        confidence, mean, vote = stored.confidence(some)
        show(f"`confidence` {name}", confidence)
        show("less `mean`", confidence - mean)
        show("less `vote_share`", confidence - vote)
    show("`mean`", mean)
    show("`vote_share`", vote)
    plain, weighted = (
        stored.average(stored.right),
        stored.average([weighted_is_right(*p, 4) for p in pairs]),
    )
    show("Accuracy of the plain vote", plain)
    show("The weighted vote's gain", weighted - plain)
    if (most := len(logits[0])) > 4:
        stops = [early_stop(*pair) for pair in pairs]
        plain = stored.average(
            [is_right(row, row["estimates"][most].answer) for row in stored.rows]
        )
        early = stored.average(
            [weighted_is_right(*p, n) for p, n in zip(pairs, stops, strict=True)]
        )
        tokens = [
            (sum(r["tokens"][:n]), sum(r["tokens"]))
            for r, n in zip(stored.rows, stops, strict=True)
        ]
        show(f"Accuracy of the plain vote of {most}", plain)
        show("Weighted early stopping's gain", early - plain)
        show("Its share of the tokens", np.divide(*map(stored.average, zip(*tokens, strict=True))))


def report(store: Path) -> None:
    sets = {folder.name: Stored(folder) for folder in sorted(store.iterdir(), reverse=True)}
    of_svamp = sets["svamp"].fit() if "svamp" in sets else None
    for name, stored in sets.items():
        print(f"\n{name}: {len(stored.rows)} questions, {stored.stories.max() + 1} stories\n")
        figures(stored, stored.held_out())
        if of_svamp and name != "svamp" and stored.layers == sets["svamp"].layers:
            print(f"\n{name}, with SVAMP's probe\n")
            figures(stored, [stored.logits(row, of_svamp) for row in stored.rows])
