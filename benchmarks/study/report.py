"""The study's tables and plot."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.study.questions import SIZES, Questions
from benchmarks.study.statistics import HeldOut, auroc, resampled
from pyuqfast.calibration.evaluation.comparison import Comparison, cell
from pyuqfast.calibration.metrics import Array

PLOTTED = ("confidence", "mean", "vote_share", "predictive_entropy", "perplexity", "std")
_Rows = dict[str, list[str]]


def _figure(values: Array, form: str, ends: str = "") -> str:
    low, high = np.nanquantile(values[1:], [0.025, 0.975])
    return f"{values[0]:{form}} ({low:{ends or form}} to {high:{ends or form}})"


class Findings:
    def __init__(self, questions: Questions) -> None:
        self.questions = questions
        self._held_out = [HeldOut(questions, size) for size in SIZES]
        self._measures = [Comparison(questions.results[n]).summary()["measures"] for n in SIZES]

    def aurocs(self, name: str) -> list[float]:
        if name == "confidence":
            return [held_out.auroc[0] for held_out in self._held_out]
        return [measures[name]["auroc"] for measures in self._measures]

    def _cells(self, name: str, column: str) -> list[str]:
        return ["{} ({})".format(*cell(measures[name], column)) for measures in self._measures]

    def by_size(self) -> _Rows:
        rows = {"Accuracy": [f"{self.questions.correct(size).mean():.3f}" for size in SIZES]}
        rows["`confidence`"] = [_figure(x.auroc, ".3f", ".2f") for x in self._held_out]
        for name, figures in self._measures[-1].items():
            direction = "" if figures["higher_is_confident"] else "low "
            rows[f"{direction}`{name}`"] = self._cells(name, "auroc")
        rows["`mean` less `vote_share`"] = self._cells("mean", "auroc_minus_vote_share")
        gains = [_figure(x.gain, "+.3f", "+.2f") for x in self._held_out]
        rows["`confidence` less `vote_share`"] = gains
        rows |= {f"ECE of `{name}`": self._cells(name, "ece") for name in ("mean", "vote_share")}
        eces = map(HeldOut.ece, self._held_out)
        rows["ECE of `confidence`"] = [f"{x:.3f} ({a:.2f} to {b:.2f})" for x, (a, b) in eces]
        rows["The same, were it exact"] = [f"{x.ece_if_true():.3f}" for x in self._held_out]
        return rows

    def overall(self) -> dict[str, str]:
        questions, most = self.questions, SIZES[-1]
        counts = resampled(len(questions))
        few = auroc(questions.field(4, "mean"), questions.correct(4))
        many = auroc(questions.field(most, "vote_share"), questions.correct(most))
        tokens, correct = questions.stopped_early()
        saved = 1 - counts @ tokens / (counts @ questions.tokens.sum(1))
        change = 100 * counts @ (correct - questions.correct(most)) / len(questions)
        unforced = [
            np.mean([path.status == "ok" for path in result.estimate.paths])
            for result in questions.results[most]
        ]
        return {
            "AUROC of `mean` at 4 paths, less `vote_share` at 16": _figure(few - many, "+.3f"),
            "Tokens that early stopping saves": _figure(saved, ".1%", ".0%"),
            "Its change in accuracy, in points": _figure(change, "+.1f"),
            "Paths that reach an answer unforced": f"{np.mean(unforced):.1%}",
        }


def _print_table(heads: list[str], rows: _Rows) -> None:
    """Measures that rank alike, as `mean` and `nll` must, share a row."""
    titles: dict[tuple[str, ...], list[str]] = {}
    for title, cells in rows.items():
        titles.setdefault(tuple(cells), []).append(title)
    lines = [["", *heads], ["---"] * (1 + len(heads))]
    lines += [[", ".join(same), *cells] for cells, same in titles.items()]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")


def _plot(studies: list[Findings], path: Path) -> None:
    figure = Figure((2.8 * len(studies) + 1.8, 3.4), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(studies), sharey=True, squeeze=False)[0]
    for panel, findings in zip(panels, studies, strict=True):
        for name in PLOTTED:
            panel.plot([*map(str, SIZES)], findings.aurocs(name), "o-", markersize=4, label=name)
        panel.axhline(0.5, color="grey", linestyle="--", linewidth=1)
        panel.set_title(findings.questions.title.replace(", ", "\n"), fontsize=9)
        panel.set_xlabel("paths")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("AUROC")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    figure.savefig(path)


def report(files: list[Path], image: Path | None, skip: int) -> None:
    studies = [Findings(Questions.load(file, skip)) for file in files]
    overall = [findings.overall() for findings in studies]
    titles = [findings.questions.title for findings in studies]
    _print_table(titles, {name: [one[name] for one in overall] for name in overall[0]})
    for title, findings in zip(titles, studies, strict=True):
        print(f"### {title}\n")
        _print_table([f"{size} paths" for size in SIZES], findings.by_size())
    if image:
        _plot(studies, image)
