"""Scoring on Ray Data, with one model in each actor. Needs the `ray` extra."""

import functools
import itertools
import json
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pyuqfast.measures import catalog
from pyuqfast.options import Sampling, takes
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.pipeline.result_lines import line_of
from pyuqfast.records import files
from pyuqfast.records.columns import Columns
from pyuqfast.records.entries import Entry, entry_of
from pyuqfast.records.images import FILES
from pyuqfast.records.rows import Row
from pyuqfast.records.shards import Shard
from pyuqfast.scorer import Scorer, pipeline_of

__all__ = ["ScoreBatch"]

_Lines = list[dict[str, Any]]


class RunSetup(NamedTuple):
    scorer_options: dict[str, Any]
    call_options: dict[str, Any]
    columns: Columns
    stored: dict[str, Any]  # the settings in the run's sidecar


class ScoreBatch:
    """A callable class for ``Dataset.map_batches``. Rows are records, as for ``pyuqfast run``.

    It adds the columns `answer`, `status`, `error`, `mean`, `std`, `nll`, `vote_share` and
    `confidence` (empty or NaN where there is none), and `result`: the whole output line, as JSON.
    The keywords are those of `Scorer.ask`, and then of `Scorer.from_pretrained`.
    """

    @takes(Sampling)
    def __init__(
        self,
        model: str,
        *,
        question_column: str | None = None,
        gold_column: str = "gold",
        **options: Any,
    ) -> None:
        """`model` is a name on the Hub, or a folder."""
        sampling = Sampling.among(options).given()  # before the slow load
        others = {name: options[name] for name in options.keys() - Sampling.names()}
        self._columns = Columns(question_column, gold=gold_column, sources=FILES)
        self._pipeline = _load(others | {"name_or_folder": model}, sampling)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        columns = self._columns
        given = {name: batch[name] for name in batch}
        used = {name: files.plain(cells) for name, cells in given.items() if columns.is_used(name)}
        if not any(map(columns.is_essential, used)):
            raise ValueError(f"The batch has no {columns.essential_names}: give question_column.")
        rows = (dict(zip(used, cells, strict=True)) for cells in zip(*used.values(), strict=True))
        lines = _lines(self._pipeline, (entry_of(Row("row", row), columns) for row in rows))

        # One type for a column in every batch, also where all its values are missing.
        added: dict[str, Any] = {"result": np.array([json.dumps(x) for x in lines], dtype=object)}
        for name in "answer", "status", "error":
            added[name] = np.array([line[name] or "" for line in lines], dtype=object)
        for name in catalog.FIELDS:
            added[name] = np.array([line[name] for line in lines], dtype=np.float64)
        # A column of the input is never lost: GSM8K's `answer` stays as `input_answer`.
        return {f"input_{n}" if n in added else n: column for n, column in given.items()} | added


def _load(scorer_options: dict[str, Any], call_options: dict[str, Any]) -> Pipeline:
    return pipeline_of(Scorer.from_pretrained(**scorer_options)).for_call(call_options)


def _lines(pipeline: Pipeline, entries: Iterable[Entry]) -> _Lines:
    return list(pipeline.run(line_of(pipeline, entry) for entry in entries))


class _ScoreShard:
    """A row is a pickled shard, since Arrow has no type for a record that may be malformed."""

    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup

    @functools.cached_property
    def _pipeline(self) -> Pipeline:
        return _load(self._setup.scorer_options, self._setup.call_options)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {"shard": [pickle.dumps(self._outcome(pickle.loads(x))) for x in batch["shard"]]}

    def _outcome(self, shard: Shard) -> Any:
        """A fault comes back as a value, so that the user gets its sentence and no traceback."""
        rows = enumerate(shard.rows, shard.first)
        entries = (entry_of(row, self._setup.columns, number) for number, row in rows)
        try:
            settings = self._pipeline.scorer_settings(self._setup.stored)
            return shard.number, settings, _lines(self._pipeline, entries)
        except (OSError, TypeError, ValueError) as error:
            return error


def run_shards(
    shards: Iterator[Shard], setup: RunSetup, actors: int | None
) -> Iterator[tuple[int, dict[str, Any], _Lines]]:
    """Yield each shard's number, settings and lines, as they finish.

    Records and results pass through Ray's object store, so the nodes need no shared disk.
    """
    if (first := next(shards, None)) is None:
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import pyarrow
    import ray

    if not ray.is_initialized():
        ray.init(logging_level="error", log_to_driver=False, include_dashboard=False)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_min_block_size = 1
    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if setup.scorer_options["device"] == "cpu":
        gpus = 0
    sizes = [int(node["Resources"]["CPU"]) for node in nodes if node["Resources"].get("CPU")]
    actors = actors or gpus or len(sizes)
    if not 0 < actors <= (gpus or sum(sizes)):
        has = f"{gpus} GPUs" if gpus else f"{sum(sizes)} CPUs"
        raise ValueError(f"The Ray cluster has {has}, which is too few for {actors} actors.")
    fitting = (n for n in range(max(sizes), 0, -1) if sum(size // n for size in sizes) >= actors)
    blocks = [
        ray.put(pyarrow.table({"shard": [pickle.dumps(shard)]}))
        for shard in itertools.chain([first], shards)
    ]
    scored = ray.data.from_arrow_refs(blocks).map_batches(
        _ScoreShard,
        fn_constructor_args=(setup,),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=0 if gpus else next(fitting),
        num_gpus=1 if gpus else 0,
    )
    for batch in scored.iter_batches(batch_size=None, prefetch_batches=0):
        for outcome in map(pickle.loads, batch["shard"]):
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome
