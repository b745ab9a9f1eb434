"""Has the model choose a path's answer among the labels, or among the numbers that it mentions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pyuqfast.engine.requests import Job, Query, ScoreRequest
from pyuqfast.kinds.answer.cutting import Cutter, NoAnswer, with_label
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.mentions import is_denied
from pyuqfast.method.events import bounds_of
from pyuqfast.method.paths import Found, Reasoning
from pyuqfast.method.table import Precision, TableScorer
from pyuqfast.method.vote import Ballot


def choose_labels(
    paths: Sequence[Reasoning], extractor: Extractor, logprobs: NDArray[np.float64]
) -> list[Reasoning]:
    """Give each path with no label the one that it makes most likely. `logprobs` are [M, K].

    That is a vote only if the path had mentioned the label.
    """
    labels = extractor.reader.labels
    assert labels
    chosen = list(paths)
    for i, path in enumerate(paths):
        is_barred = path.is_cut_off or path.error is NoAnswer.REFUSED
        if path.found or is_barred or logprobs[i].max() == -math.inf:
            continue
        label = labels.names[int(logprobs[i].argmax())]
        _, reply = extractor.reply_in(path.said)
        mentioned = (
            one.answer for one in labels.mentions(reply) if not is_denied(reply, one.start)
        )
        chosen[i] = with_label(path, label, is_guess=label not in mentioned or bool(path.error))
    return chosen


def label_of(cutter: Cutter, reply: Reasoning) -> Job[Reasoning]:
    """Let the model choose the reply's answer among the labels that the reply mentions."""
    ballot = Ballot([reply], labels=cutter.extractor.labels)
    precision = Precision(has_all_paths=True, is_tight=False)
    table = yield from TableScorer(cutter, ballot).fill([reply], precision)
    (chosen,) = choose_labels([reply], cutter.extractor, table[0])
    return replace(reply, error=NoAnswer.NOT_STATED) if chosen.is_guess else chosen


def choose_numbers(cutter: Cutter, paths: Sequence[Reasoning]) -> Job[list[Found | None]]:
    """Find which of each path's last numbers is likeliest after the path's cue."""
    numbers = [cutter.extractor.numbers(path.said) for path in paths]
    chosen = [own[0] if own else None for own in numbers]
    due = [i for i, own in enumerate(numbers) if len(own) > 1]
    if not due:
        return chosen

    not_a_digit = cutter.vocabulary.endings("number", after=".")
    stems = []
    queries = []
    for i in due:
        path = paths[i]
        texts = [path.gap + path.said[one.start : one.end].strip() for one in numbers[i]]
        stem, sequences = cutter.forked(path.stem, path.rest, texts)
        stems.append(stem)
        queries.append([Query(tokens, not_a_digit) for tokens in sequences])
    rows = yield ScoreRequest(cutter.prefix, stems, queries)
    for i, row in zip(due, rows, strict=True):
        chosen[i] = numbers[i][int(np.argmax([bounds_of(reply).low for reply in row]))]
    return chosen
