"""Samples a prompt's paths, and sees that each ends in an answer."""

from collections.abc import Sequence
from dataclasses import replace

from pyuqfast import _checks
from pyuqfast.answers.voting import ROUND, is_settled
from pyuqfast.method.read import PathReader, Reasoning, status_of
from pyuqfast.method.vocabulary import CLOSING_MARKS
from pyuqfast.requests import (
    CompletionRequest,
    Job,
    PathStart,
    Pause,
    Resume,
    SampleRequest,
    Tokens,
)
from pyuqfast.sampling import Sampling

_FORCED_TOKENS = 16  # for an answer after a forced cue
_CLOSING_TOKENS = 48  # of the context, kept free for a forced cue, its answer and the candidates
_MARK_REACH = 3  # an answer is complete only within so many characters of a closing mark


def sample(reader: PathReader, sampling: Sampling, *, stats_follow: bool) -> Job[list[Reasoning]]:
    prompt, seeds = reader.prompt, sampling.path_seeds(reader.prompt.tokens)
    paths: list[Reasoning] = []
    while not is_settled([path.answer for path in paths], sampling.n_paths):
        some = seeds[len(paths) :][: ROUND if sampling.early_stop else None]
        if reader.member.samples_outside:
            request = CompletionRequest(
                reader.prefix, prompt.messages or prompt.text, some, sampling
            )
            paths += map(reader.completed, (yield request))
        else:
            paths += yield from _round(reader, some, sampling, stats_follow)
    return paths


def _round(
    reader: PathReader, seeds: list[str], sampling: Sampling, stats_follow: bool
) -> Job[list[Reasoning]]:
    tokens, words, context = reader.prompt.tokens, reader.member.vocabulary, reader.member.context
    limit, least = sampling.max_new_tokens, len(tokens) + _CLOSING_TOKENS
    _checks.fits("The prompt with room for an answer", least, context, "prompt")
    limit = limit if context is None else min(limit, context - least + 1)
    starts = [PathStart(seed, may_stop=False) for seed in seeds]
    request = SampleRequest(tokens, starts, limit, sampling, words.stop, words.blank, words.closing)
    of_numbers = reader.extractor.answer_type in ("auto", "number") and not reader.extractor.labels
    hints = words.around_numbers if of_numbers else ()
    request = replace(request, to_be_scored=hints, likely_ends=["\nQ:"])
    drawn = yield from _draw(reader, replace(request, stats_follow=stats_follow), [""] * len(seeds))

    paths: dict[int, Reasoning] = {}
    texts: dict[int, str] = {}  # of the paths that must be made to finish
    starts = []
    for i, path in enumerate(drawn):
        cut_off = len(path) == limit and path[-1] not in words.stop
        stem, text = reader.continued(reader.tail, "", path)
        found = reader.extractor.find(text, ended=not cut_off)
        if found and (found.complete_at or not cut_off):
            paths[i] = reader.cut(text[: found.complete_at], status_of(found), found, stem)
            continue
        if not found and reader.extractor.labels:  # the table will show which it would choose
            text = reader.spaced(reader.extractor.with_cue(text))
            paths[i] = reader.cut(text, "no_answer", None, reader.tokens_for(text, stem))
            continue
        if not found:  # otherwise it was cut off inside its answer, where "1" may have been "18"
            text = reader.spaced(reader.extractor.with_cue(text))
            stem = reader.tokens_for(text, stem)
        texts[i] = text
        starts.append(
            PathStart(seeds[i], stem, len(path), may_stop=bool(reader.extractor.find(text)))
        )

    request = replace(request, prefix=reader.prefix, starts=starts, limit=_FORCED_TOKENS)
    endings = (yield from _draw(reader, request, list(texts.values()))) if texts else []
    for (i, text), start, ending in zip(texts.items(), starts, endings, strict=True):
        whole, longer = reader.continued(start.stem, text, ending)
        if found := reader.extractor.find(longer):
            paths[i] = reader.cut(longer[: found.complete_at], "forced", found, whole)
        else:
            paths[i] = reader.cut(reader.extractor.with_cue(text), "no_answer", None, whole)
    forced = dict(zip(texts, map(len, endings), strict=True))
    return [replace(paths[i], sampled=len(x) + forced.get(i, 0)) for i, x in enumerate(drawn)]


def _draw(reader: PathReader, request: SampleRequest, texts: list[str]) -> Job[Sequence[Tokens]]:
    """Continue `texts`, and end each as soon as its answer is complete."""
    pieces, lengths = reader.member.vocabulary.pieces, [0] * len(texts)
    size, reply = len(pieces), (yield request)  # a server's model may have more rows
    while isinstance(reply, Pause):
        for i, tokens in reply.drawn.items():
            texts[i] += "".join(pieces[token] for token in tokens[lengths[i] :] if token < size)
            lengths[i] = len(tokens)
        reply = yield Resume(
            end=[i for i in reply.drawn if reader.extractor.is_over(texts[i])],
            watch=[i for i in reply.drawn if not CLOSING_MARKS.isdisjoint(texts[i][-_MARK_REACH:])],
        )
    return reply
