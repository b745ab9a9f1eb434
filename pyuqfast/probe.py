"""The public class of a probe."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pyuqfast import _checks, registry
from pyuqfast.calibration.probing.fitted import Fitted
from pyuqfast.options import Draws, takes
from pyuqfast.prompts.prompter import Prompt
from pyuqfast.records.columns import Columns
from pyuqfast.records.images import FILES
from pyuqfast.records.inputs import Inputs, inputs_of_item
from pyuqfast.records.rows import indexed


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
        from pyuqfast.calibration.probing.training import verdict
        from pyuqfast.pipeline.probe_fitting import GradedRecord, fit

        if not hasattr(scorer, "_pipeline"):
            raise TypeError(f"scorer must be a Scorer, not {type(scorer).__name__}.")
        sampling = Draws.of(n_paths=n_paths, seed=seed, **options).given()
        sampling["max_thinking_tokens"] = max_thinking_tokens

        items = [item for _, item in indexed(questions)]
        truths = list(_checks.items(golds))
        given = [None] * len(items) if paths is None else list(_checks.items(paths))
        for name, column in ("golds", truths), ("lists of paths", given):
            if len(column) != len(items):
                raise ValueError(f"There are {len(items):,} questions and {len(column):,} {name}.")

        graded = []
        for i, (item, truth, own_paths) in enumerate(zip(items, truths, given, strict=True)):
            try:
                record = registry.record_for(_inputs(item, own_paths, schema, truth))
            except (TypeError, ValueError) as error:
                raise ValueError(f"Question {i}: {error}") from None
            graded.append(GradedRecord(f"Question {i}", record, truth))
        fitted = fit(vars(scorer)["_pipeline"], graded, sampling, journal)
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


def _inputs(question: Any, paths: Any, schema: Any, gold: Any) -> Inputs:
    if not isinstance(question, Mapping):
        return Inputs({"prompt": question, "paths": paths, "schema": schema}, sources=FILES)
    are_spans = isinstance(gold, list) and all(isinstance(x, (list, tuple, dict)) for x in gold)
    if "reply" in question and are_spans and schema is None and "schema" not in question:
        return inputs_of_item(question, Columns(reply="reply", kind="sentences"), "reply")

    if paths is not None:
        question = {"paths": list(_checks.items(paths, "paths")), **question}
    second = "paths" if "paths" in question else None
    return inputs_of_item(question, Columns(defaults={"schema": schema}, sources=FILES), second)


def fitted_of(probe: Probe) -> Fitted:
    """Give the rest of this package a probe's numbers."""
    return probe._fitted  # noqa: SLF001 (this module's own name)
