"""Has a probe say how likely each path is to be right."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyuqfast.engine.requests import HiddenMeansRequest, Job
from pyuqfast.method.member import ProbeFacts
from pyuqfast.method.read import PathReader, Reasoning


def hidden_means(reader: PathReader, paths: Sequence[Reasoning]) -> Job[Any]:
    """[paths, 2, values]: over each path up to the end of its answer, and over that answer.

    For a field they are the row before its value, and the mean over the value.
    """
    sequences, spans = zip(*(path.rows or _rows(reader, path) for path in paths), strict=True)
    return (yield HiddenMeansRequest(reader.prefix, sequences, spans))


def _rows(reader: PathReader, path: Reasoning) -> tuple[list[int], list[slice]]:
    tokens, first = reader.up_to_answer(path)
    return tokens, [slice(first, None), slice(min(len(path.stem), len(tokens) - 1), None)]


def probed(
    reader: PathReader, paths: Sequence[Reasoning], probe: ProbeFacts | None
) -> Job[list[Reasoning]]:
    """With its `probe_logit`, each path that has an answer."""
    done = list(paths)
    if probe and (due := [i for i, p in enumerate(paths) if p.found and p.probe_logit is None]):
        means = yield from hidden_means(reader, [paths[i] for i in due])
        for i, own in zip(due, means, strict=True):  # value n holds the weights of span n
            done[i] = replace(paths[i], probe_logit=probe.bias + float(own.trace()))
    return done
