"""Scoring on Ray Data, with one model in each actor. Needs the `ray` extra."""

import functools
import itertools
import json
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pyuqfast.measures import catalog
from pyuqfast.options import Sampling, takes
from pyuqfast.pipeline.call import Call
from pyuqfast.pipeline.result_lines import line_of
from pyuqfast.records import files
from pyuqfast.records.columns import Columns
from pyuqfast.records.rows import Record, Row
from pyuqfast.scorer import Scorer, pipeline_of

__all__ = ["ScoreBatch"]

_Lines = list[dict[str, Any]]
# The options of sampling, the settings that the run has stored, and the scorer's options.
_Setup = tuple[dict[str, Any], dict[str, Any], dict[str, Any]]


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
        self._fields = Columns(question_column, gold=gold_column)
        self._call = _load(sampling, others | {"name_or_folder": model})

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: batch[name] for name in batch}
        used = {n: column for n, column in given.items() if self._fields.is_used(n)}
        if not any(map(self._fields.is_essential, used)):
            raise ValueError(
                f"The batch has no {self._fields.essential_names}: give question_column."
            )
        rows = zip(*map(files.plain, used.values()), strict=True)
        records = (self._fields.record(Row("row", dict(zip(used, r, strict=True)))) for r in rows)
        lines = _lines(self._call, records)
        # One type for a column in every batch, also where all its values are missing.
        added: dict[str, Any] = {"result": np.array([json.dumps(x) for x in lines], dtype=object)}
        for name in "answer", "status", "error":
            added[name] = np.array([line[name] or "" for line in lines], dtype=object)
        for name in catalog.FIELDS:
            added[name] = np.array([line[name] for line in lines], dtype=np.float64)
        # A column of the input is never lost: GSM8K's `answer` stays as `input_answer`.
        return {f"input_{n}" if n in added else n: column for n, column in given.items()} | added


def _load(sampling: dict[str, Any], options: dict[str, Any]) -> Call:
    return Call(pipeline_of(Scorer.from_pretrained(**options)), sampling)


def _lines(call: Call, records: Iterable[Record]) -> _Lines:
    return list(call.pipeline.run(line_of(call, record) for record in records))


class _ScoreShard:
    """A row is a pickled shard, since Arrow has no type for a record that may be malformed."""

    def __init__(self, setup: _Setup) -> None:
        sampling, self._stored, options = setup
        self._call = functools.cache(lambda: _load(sampling, options))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {"shard": [pickle.dumps(self._outcome(*pickle.loads(x))) for x in batch["shard"]]}

    def _outcome(self, number: int, records: list[Record]) -> Any:
        """A fault comes back as a value, so that the user gets its sentence and no traceback."""
        try:
            return (
                number,
                dict(self._call().pipeline.settings(self._stored)),
                _lines(self._call(), records),
            )
        except (OSError, TypeError, ValueError) as error:
            return error


def run_shards(
    shards: Iterator[tuple[int, list[Record]]], setup: _Setup, actors: int | None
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
    resources, nodes = ray.cluster_resources(), [node for node in ray.nodes() if node["Alive"]]
    gpus = 0 if setup[-1]["device"] == "cpu" else int(resources.get("GPU", 0))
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
