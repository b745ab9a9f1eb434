"""The public class of a probe."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from pyuqfast import _checks
from pyuqfast.calibration.probing.fitted import Fitted
from pyuqfast.options import Draws, takes
from pyuqfast.prompts.prompter import Prompt
from pyuqfast.records.columns import Columns
from pyuqfast.records.rows import Record, indexed


class Probe:
    """A linear probe of a model's hidden states, for `Scorer`. Make one with `fit` or `load`."""

    _fitted: Fitted

    @classmethod
    @takes(Draws)
    def fit(
        cls,
        scorer: Any,
        questions: Iterable[Prompt | Mapping[str, Any]],
        golds: Iterable[Any],
        paths: Iterable[Iterable[str] | None] | None = None,
        *,
        schema: Any = None,
        n_paths: int = 4,
        max_thinking_tokens: int | None = None,
        seed: int | None = 0,
        journal: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Self:
        """Fit on whether each path's answer matches its question's gold. Needs the `eval` extra.

        With a `schema`, each gold is an object and the probe rates fields. A question may be a
        record. If that has a `reply`, a `context` and a list of unsupported spans as its gold, the
        probe rates sentences.

        Questions without `paths` get theirs as in `Scorer.ask`. With a `journal` file, the same
        call goes on from where it was cut off. Progress and the held-out gain go to standard error.
        """
        from pyuqfast.calibration.probing.regression import verdict
        from pyuqfast.pipeline.probe_fitting import fit

        if not hasattr(scorer, "_pipeline"):
            raise TypeError(f"scorer must be a Scorer, not {type(scorer).__name__}.")
        how = Draws.of(n_paths=n_paths, seed=seed, **options).given()
        how["max_thinking_tokens"] = max_thinking_tokens
        columns = [[item for _, item in indexed(questions)], list(_checks.items(golds))]
        columns.append([None] * len(columns[0]) if paths is None else list(_checks.items(paths)))
        for name, column in zip(("golds", "lists of paths"), columns[1:], strict=True):
            if len(column) != len(columns[0]):
                raise ValueError(
                    f"There are {len(columns[0]):,} questions and {len(column):,} {name}."
                )
        graded = [
            replace(_record(prompt, given, schema, gold), place=f"Question {i}")
            for i, (prompt, gold, given) in enumerate(zip(*columns, strict=True))
        ]
        fitted = fit(vars(scorer)["_pipeline"], graded, how, journal)
        print(verdict(fitted.report), file=sys.stderr)
        return cls._of(fitted)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls._of(Fitted.load(path))

    @classmethod
    def _of(cls, fitted: Fitted) -> Self:
        probe = object.__new__(cls)
        probe._fitted = fitted
        return probe

    def save(self, path: str | os.PathLike[str]) -> None:
        self._fitted.save(path)

    @property
    def settings(self) -> dict[str, Any]:
        """The model and the prompt settings that it holds for."""
        return dict(self._fitted.settings)

    @property
    def report(self) -> dict[str, Any]:
        """What the fit chose, and its held-out `gain` in AUROC over `mean`."""
        return dict(self._fitted.report)


def _record(question: Any, paths: Any, schema: Any, gold: Any) -> Record:
    if not isinstance(question, Mapping):
        return Record(prompt=question, paths=paths, schema=schema, gold=gold)
    are_spans = isinstance(gold, list) and all(isinstance(x, (list, tuple, dict)) for x in gold)
    if "reply" in question and are_spans and schema is None and "schema" not in question:
        record = Columns(reply="reply", sentences=True).of_item(question, "reply")
        return replace(record, unsupported=gold)
    record = Columns(schema=schema).of_item(question, "paths" if "paths" in question else None)
    return replace(record, paths=record.paths or paths, gold=gold)


def fitted_of(probe: Probe) -> Fitted:
    """For the rest of this package."""
    return probe._fitted  # noqa: SLF001 (this module's own name)
