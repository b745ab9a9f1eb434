"""One self-contained HTML page: the table, three plots, and the most confident mistakes."""

import base64
import io
import math
from importlib.resources import files

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyuqfast import registry
from pyuqfast.calibration.evaluation.breakdown import policy_sentence
from pyuqfast.calibration.evaluation.comparison import (
    BASELINE,
    COLUMNS,
    Comparison,
    cell,
    columns_of,
)
from pyuqfast.calibration.evaluation.figures import Evaluation
from pyuqfast.calibration.evaluation.intervals import in_words
from pyuqfast.measures.catalog import MEASURES
from pyuqfast.views import thumbnails

_RIGHT = "#0072b2"
_WRONG = "#d55e00"
_GUIDE = "#777777"
_MOST_POINTS = 5000
_COLOURS = {"confidence": "#009e73", "mean": "#0072b2", BASELINE: "#e69f00", "std": "#cc79a7"}
_COLOURS["probe"] = "#56b4e9"


def _reliability(axes: Axes, comparison: Comparison) -> None:
    axes.plot([0, 1], [0, 1], "--", color=_GUIDE, label="calibrated")
    for name, ranking in comparison.rankings.items():
        if name in MEASURES and MEASURES[name].is_probability:
            rows, claimed, right = ranking.bins(np.ones(len(comparison.correct)))
            x, y = (column[rows > 0] / rows[rows > 0] for column in (claimed, right))
            axes.plot(x, y, color=_COLOURS[name], label=name)
            axes.scatter(x, y, 8 + 300 * rows[rows > 0] / rows.sum(), color=_COLOURS[name])
    axes.set(title="Reliability", xlabel="the measure", ylabel="share of answers that are right")


def _risk_coverage(axes: Axes, comparison: Comparison) -> None:
    size = len(comparison.correct)
    coverage = np.arange(1, size + 1) / size
    colours = {kind.parts.baseline: _COLOURS["mean"] for kind in registry.kinds()} | _COLOURS
    for name in colours.keys() & comparison.rankings.keys():
        risks = comparison.rankings[name].risks(np.ones(size))
        axes.plot(coverage, risks, color=colours[name], label=name)
    oracle = np.maximum(1 - comparison.correct.mean() / coverage, 0)
    axes.plot(coverage, oracle, "--", color=_GUIDE, label="oracle")
    axes.set(title="Risk and coverage", xlabel="share answered", ylabel="error rate among those")


def _mean_and_std(axes: Axes, comparison: Comparison) -> None:
    shown = np.flatnonzero(comparison.scored)[:: len(comparison.scored) // _MOST_POINTS + 1]
    for label, right, colour, marker in ("right", True, _RIGHT, "o"), ("wrong", False, _WRONG, "x"):
        rows = shown[comparison.correct[shown] == right]
        if {"mean", "std"} <= comparison.scores.keys():
            mean = comparison.scores["mean"][rows]
            std = -comparison.scores["std"][rows]
            axes.scatter(mean, std, 14, colour, marker=marker, alpha=0.6, label=label)
        else:
            axes.scatter([], [], label=label)
    axes.set(title="Mean and spread", xlabel="mean", ylabel="std")


def _plots(comparison: Comparison) -> list[tuple[str, str]]:
    plots = []
    for draw in _reliability, _risk_coverage, _mean_and_std:
        figure = Figure((4.2, 3.8), dpi=150, layout="constrained")
        axes = figure.subplots()
        draw(axes, comparison)
        axes.set_xlim(-0.03, 1.03)
        axes.spines[["top", "right"]].set_visible(False)
        handles, labels = axes.get_legend_handles_labels()
        entries = sorted(zip(labels, handles, strict=True), key=lambda entry: entry[0])
        axes.legend([h for _, h in entries], [label for label, _ in entries], fontsize=8)
        image = io.BytesIO()
        figure.savefig(image, format="png", metadata={"Software": None})
        plots.append((axes.get_title(), base64.b64encode(image.getvalue()).decode()))
    return plots


def page(title: str, evaluation: Evaluation) -> str:
    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(
        title=title,
        summary=evaluation.summary,
        kinds=evaluation.kinds,
        repeats_the_whole=evaluation.repeats_the_whole,
        tables=evaluation.tables(),
        plots=_plots(evaluation.plotted) if evaluation.plotted else [],
        replies=evaluation.marked,
        mistakes=evaluation.whole.mistakes if evaluation.whole else [],
        columns=COLUMNS,
        columns_of=columns_of,
        thumbnails=thumbnails,
        cell=cell,
        in_words=in_words,
        policy_sentence=policy_sentence,
        view_of=lambda result: registry.kind_of(result.estimate).view,
        exp=math.exp,
    )
