"""Samples a prompt's paths, all at once or until the vote is settled."""

from dataclasses import replace
from typing import Any

from pyuqfast import _checks
from pyuqfast.engine.requests import CompletionRequest, Job
from pyuqfast.measures.similarity import Similarity
from pyuqfast.method.early_stop import ROUND, WEIGHTED_ROUND, is_settled, is_settled_by_weight
from pyuqfast.method.groups import ModelPaths
from pyuqfast.method.path_reader import PathReader
from pyuqfast.method.paths import Reasoning, Written
from pyuqfast.options import Sampling
from pyuqfast.prompts.chat import parts_of_text
from pyuqfast.prompts.prompter import Rendered
from pyuqfast.prompts.tools import Messages
from pyuqfast.records.image_parts import MARK
from pyuqfast.records.images import data_url


def sample(
    reader: PathReader,
    sampling: Sampling,
    similarity: Similarity,
    *,
    stats_follow: bool,
    to_end: bool,
) -> Job[ModelPaths]:
    """Sample a prompt's paths. With `to_end`, each goes on past its answer to its own end."""
    seeds = sampling.path_seeds(reader.prompt.tokens)
    paths: list[Reasoning] = []
    while not (yield from _is_settled(reader, paths, sampling, similarity)):
        due = seeds[len(paths) :]
        if sampling.early_stop:
            due = due[: WEIGHTED_ROUND if paths and sampling.weighted else ROUND]

        if reader.member.sampler:
            replies = yield from _from_the_sampler(reader, sampling, due)
            paths += yield from reader.read_completed(replies)
        else:
            writer = reader.writer(sampling, to_end)
            replies = yield from writer.write(due, stats_follow=stats_follow)
            paths += yield from reader.read_written(writer, due, replies)
        if sampling.weighted:
            paths = (yield from reader.group(paths).probed()).paths
    return reader.group(paths)


def _from_the_sampler(
    reader: PathReader, sampling: Sampling, seeds: list[str]
) -> Job[list[Written]]:
    prompt = reader.prompt
    options: dict[str, Any] = reader.api_options()
    if prompt.messages:
        chat = reader.member.prompter.chat
        chat = replace(chat, variables=chat.variables | prompt.variables)
        options = chat.for_a_server(prompt.messages) | options
    if sampling.stop:
        options["stop"] = sampling.stop
    request = CompletionRequest(_for_an_api(prompt) or prompt.text, seeds, sampling, options)
    completions = yield reader.member.sampler(request)

    replies = []
    for completion in reader.thoughts.going_on(completions, prompt.text):
        _checks.text("A sampled path", completion.text)
        text = completion.with_calls
        replies.append(Written(text, completion.cut_off, draws=len(reader.vocabulary.encode(text))))
    return replies


def _for_an_api(prompt: Rendered) -> Messages | None:
    if not (prompt.messages and prompt.pages):
        return prompt.messages
    urls = (data_url(page.pixels) for page in prompt.pages)

    def image_part() -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": next(urls)}}

    return [
        {**message, "content": parts_of_text(message["content"], image_part)}
        if MARK in (message.get("content") or "")
        else message
        for message in prompt.messages
    ]


def _is_settled(
    reader: PathReader, paths: list[Reasoning], sampling: Sampling, similarity: Similarity
) -> Job[bool]:
    if len(paths) in (0, sampling.n_paths):
        return bool(paths)
    votes = yield from reader.votes(paths, similarity)
    if sampling.weighted:
        return is_settled_by_weight(votes, [path.probe for path in paths], sampling.n_paths)
    return is_settled(votes, sampling.n_paths)
