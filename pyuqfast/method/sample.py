"""Samples a prompt's paths, and asks for the answer of one that ends without giving it."""

from dataclasses import replace
from typing import Any

from pyuqfast.engine.requests import CompletionRequest, Job
from pyuqfast.kinds.answer import model_reading
from pyuqfast.kinds.answer.voting import ROUND, WEIGHTED_ROUND, is_settled, is_settled_by_weight
from pyuqfast.measures.similarity import Similarity
from pyuqfast.method.probe_values import probed
from pyuqfast.method.read import PathReader, Reasoning, Written
from pyuqfast.method.vote import ballot_of, with_words_kept
from pyuqfast.method.write import Unfinished, Writer
from pyuqfast.options import Sampling

_FORCED_TOKENS = 16  # for an answer after a forced cue


def sample(
    reader: PathReader,
    sampling: Sampling,
    similarity: Similarity,
    *,
    stats_follow: bool,
    to_end: bool,
) -> Job[list[Reasoning]]:
    """With `to_end`, a path goes on past its answer until the model ends it."""
    prompt, seeds = reader.prompt, sampling.path_seeds(reader.prompt.tokens)
    paths: list[Reasoning] = []
    while not (yield from _is_settled(reader, paths, sampling, similarity)):
        size = WEIGHTED_ROUND if paths and sampling.weighted else ROUND
        some = seeds[len(paths) :][: size if sampling.early_stop else None]
        if sampler := reader.member.sampler:
            asked, options = prompt.messages or prompt.text, _for_a_sampler(reader, sampling)
            replies = yield sampler(CompletionRequest(asked, some, sampling, options))
            new = [*reader.completed(replies)]
        else:
            writer = Writer(reader, sampling, to_end)
            written = yield from writer.write(some, stats_follow=stats_follow)
            new = yield from _read(reader, writer, some, written)
        paths += yield from model_reading.read(reader, new)
        if sampling.weighted:
            paths = yield from probed(reader, paths, reader.member.probe_of("answer"))
    return paths


def _for_a_sampler(reader: PathReader, sampling: Sampling) -> dict[str, Any]:
    prompt, chat = reader.prompt, reader.member.prompter.chat
    chat = replace(chat, variables=chat.variables | prompt.variables)
    options = chat.for_a_server(prompt.messages) if prompt.messages else {}
    options |= {"stop": sampling.stop} if sampling.stop else {}
    return options | (reader.schema.for_an_api() if reader.schema else {})


def _is_settled(
    reader: PathReader, paths: list[Reasoning], sampling: Sampling, similarity: Similarity
) -> Job[bool]:
    """By the same vote as the one that is reported."""
    if len(paths) in (0, sampling.n_paths):
        return bool(paths)
    answers = with_words_kept(paths, None)[0]
    voters = [replace(path, found=found) for path, found in zip(paths, answers, strict=True)]
    votes = (
        yield from ballot_of(voters, reader.prompt.question, reader.extractor, similarity)
    ).votes
    if sampling.weighted:
        return is_settled_by_weight(votes, [path.probe for path in paths], sampling.n_paths)
    return is_settled(votes, sampling.n_paths)


def _read(
    reader: PathReader, writer: Writer, seeds: list[str], replies: list[Written]
) -> Job[list[Reasoning]]:
    paths, unfinished, extractor = dict[int, Reasoning](), dict[int, Unfinished](), reader.extractor
    cut_off = [reply.is_cut_off and not extractor.is_over(reply.text) for reply in replies]
    for i, reply in enumerate(replies):
        if typed := reader.typed(reply):
            paths[i], cut_off[i] = typed, typed.is_cut_off
            continue
        text, tokens = reply.text, reply.tokens or []
        # A path that was written only up to its answer has had no chance to take that back.
        found = extractor.find(text)
        if not (found and found.complete_at and not writer.to_end):
            found = extractor.find(text, ended=not cut_off[i])
        if found and cut_off[i]:  # inside its answer, where "1" may have been "18"
            unfinished[i] = Unfinished(seeds[i], tokens, text, reply.draws, may_stop=True)
            continue
        text = extractor.own_text(text)[: found.complete_at] if found else text
        paths[i] = path = reader.of_text(text, found, tokens, is_cut_off=cut_off[i])
        # Only a prompt that asked for an answer may force one. With labels, the table chooses.
        is_asked_for = reader.prompt.instructed or extractor.reader.among_options
        if path.is_unread and is_asked_for and not extractor.labels:
            unfinished[i] = Unfinished(seeds[i], path.drawn or [], path.text, reply.draws)

    cued_texts = {i: path.text for i, path in unfinished.items()}
    if unfinished:
        yield from writer.go_on([*unfinished.values()], _FORCED_TOKENS)
    for i, forced in unfinished.items():
        found = extractor.find(forced.text)
        text = forced.text[: found.complete_at] if found else extractor.with_cue(cued_texts[i])
        paths[i] = reader.cut(text, "forced" if found else "no_answer", found, forced.tokens)
    counts = [unfinished[i].draws if i in unfinished else x.draws for i, x in enumerate(replies)]
    return [
        replace(paths[i], sampled=counts[i], is_cut_off=cut_off[i], written=reply)
        for i, reply in enumerate(replies)
    ]
