"""The study's tables and plot, from the stored paths."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

from pyuqfast import Policy
from pyuqfast.evaluation.comparison import RESAMPLES, Comparison, cell
from pyuqfast.policy.policy import _regress
from pyuqfast.records.results import Result, _result

SIZES = (2, 4, 8, 16)
PLOTTED = ("confidence", "mean", "vote_share", "predictive_entropy", "perplexity", "std")


def with_confidence(results: list[Result]) -> list[Result]:
    """A policy's confidence, each from a fit on the other four fifths of the questions."""
    judged = list(results)
    for fitted, held_out in KFold(5, shuffle=True, random_state=0).split(results):
        some = [results[i] for i in fitted if results[i].estimate.status == "ok"]
        model = _regress([r.estimate for r in some], [r.correct for r in some])
        policy = Policy(0.5, 0.0, 1.0, {}, *model)
        for i in held_out:
            judged[i] = replace(results[i], estimate=policy.apply(results[i].estimate))
    return judged


def interval(statistic: Callable[[Any], float], size: int, form: str) -> str:
    """`statistic` takes the indices of some questions."""
    resamples = np.random.default_rng(0).integers(size, size=(RESAMPLES, size))
    low, high = np.nanquantile([statistic(rows) for rows in resamples], [0.025, 0.975])
    return f"{statistic(np.arange(size)):{form}} ({low:{form}} to {high:{form}})"


def targets(lines: list[dict[str, Any]], results: dict[int, list[Result]]) -> dict[str, str]:
    def auroc(size: int, name: str, rows: Any) -> float:
        correct = np.array([r.correct for r in results[size]])[rows]
        scores = np.array([getattr(r.estimate, name) or 0 for r in results[size]])[rows]
        return roc_auc_score(correct, scores) if 0 < correct.mean() < 1 else np.nan

    spent = np.array([sum(line["tokens"][: line["early_stop"]]) for line in lines])
    whole = np.array([sum(line["tokens"]) for line in lines])
    early = np.array([line["results"][str(line["early_stop"])]["correct"] for line in lines])
    change = 100.0 * early - 100 * np.array([r.correct for r in results[16]])
    forced = np.array([[p.status != "ok" for p in r.estimate.paths] for r in results[16]])
    statistics: dict[str, tuple[Callable[[Any], float], str]] = {
        "AUROC of `mean` at 4 paths, less `vote_share` at 16": (
            lambda rows: auroc(4, "mean", rows) - auroc(16, "vote_share", rows),
            "+.3f",
        ),
        "Tokens that early stopping saves": (lambda r: 1 - spent[r].sum() / whole[r].sum(), ".0%"),
        "Its change in accuracy, in points": (lambda rows: change[rows].mean(), "+.1f"),
        "Paths that reach an answer unforced": (lambda rows: 1 - forced[rows].mean(), ".1%"),
    }
    return {name: interval(f, len(lines), form) for name, (f, form) in statistics.items()}


def table(summaries: dict[int, dict[str, Any]]) -> list[list[str]]:
    def row(title: str, name: str, column: str) -> list[str]:
        cells = (cell(summary["measures"][name], column) for summary in summaries.values())
        return [title, *(f"{value} ({span})" for value, span in cells)]

    rows = [["", *(f"{size} paths" for size in SIZES)], ["---"] * (1 + len(SIZES))]
    rows.append(["Accuracy", *(f"{summary['accuracy']:.3f}" for summary in summaries.values())])
    for name, figures in summaries[16]["measures"].items():
        rows.append(
            row(f"{'' if figures['higher_is_confident'] else 'low '}`{name}`", name, "auroc")
        )
    for name in "mean", "confidence":
        rows.append(row(f"`{name}` less `vote_share`", name, "auroc_minus_vote_share"))
    return rows + [row(f"ECE of `{name}`", name, "ece") for name in PLOTTED[:3]]


def plot(studies: dict[str, dict[int, dict[str, Any]]], path: Path) -> None:
    figure = Figure((3.4 * len(studies) + 1.8, 3.4), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(studies), sharey=True, squeeze=False)[0]
    for panel, (title, summaries) in zip(panels, studies.items(), strict=True):
        for name in PLOTTED:
            aurocs = [summaries[size]["measures"][name]["auroc"] for size in SIZES]
            panel.plot([str(size) for size in SIZES], aurocs, "o-", markersize=4, label=name)
        panel.axhline(0.5, color="grey", linestyle="--", linewidth=1)
        panel.set_title(title.replace(", ", "\n", 1), fontsize=9)
        panel.set_xlabel("paths")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("AUROC")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    figure.savefig(path)


def report(store: Path, image: Path | None) -> None:
    studies = {}
    for file in sorted(store.glob("*.jsonl"), reverse=True):
        lines = [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]]
        results = {
            size: with_confidence([_result(line["results"][str(size)]) for line in lines])
            for size in SIZES
        }
        title = f"{file.stem}, {len(lines)} questions"
        studies[title] = {size: Comparison(results[size]).summary() for size in SIZES}
        print(f"### {title}\n")
        print(*(f"| {' | '.join(row)} |" for row in table(studies[title])), "", sep="\n")
        print(*(f"- {name}: {x}" for name, x in targets(lines, results).items()), "", sep="\n")
    if image:
        plot(studies, image)
