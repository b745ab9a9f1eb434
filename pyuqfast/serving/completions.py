"""The jobs behind a chat completion. Each sends its reply as JSON: whole, or chunk by chunk."""

import secrets
import time
from dataclasses import replace
from typing import Any, NamedTuple

from pyuqfast import registry
from pyuqfast.engine.remote.connection import submit
from pyuqfast.engine.remote.upstream import Upstream
from pyuqfast.engine.requests import Job
from pyuqfast.errors import SamplerError
from pyuqfast.estimate import Estimate, Usage
from pyuqfast.kinds.answer import AnswerRecord, names_a_format
from pyuqfast.kinds.fields import FieldsRecord
from pyuqfast.method.groups import ModelPaths
from pyuqfast.method.path_reader import PathReader
from pyuqfast.options import Sampling
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.records import completions
from pyuqfast.records.completions import Completion
from pyuqfast.records.inputs import Inputs
from pyuqfast.serving.any_request import estimate_of_any, own_estimate
from pyuqfast.serving.chat import OF_THE_CHECK, Chat
from pyuqfast.serving.choices import Deltas, Json, Send, choices
from pyuqfast.serving.relay import Heard


class _Vote(NamedTuple):
    estimate: Estimate
    choices: list[Json]
    deltas: Deltas


class Reply:
    """One request's reply. Each of its jobs returns the estimate."""

    def __init__(self, chat: Chat, model: str, send: Send, *, is_for_a_framework: bool) -> None:
        self._chat = chat
        self._send = send
        self._is_for_a_framework = is_for_a_framework
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
            "object": "chat.completion.chunk" if chat.stream else "chat.completion",
        }

    def voted(self, pipeline: Pipeline) -> Job[Estimate]:
        """The choices are paths, each to its own end. The first gave the voted answer."""
        record = replace((yield from self._record(pipeline)), to_end=True)
        votes = [(yield from self._vote(pipeline, record))]
        estimate = votes[0].estimate

        def second_vote(fallback: Pipeline) -> Job[Estimate]:
            votes.append((yield from self._vote(fallback, record)))
            return votes[-1].estimate

        if pipeline.fallback and estimate.abstain:
            estimate = yield from pipeline.fallback.estimate(estimate, second_vote)
        vote = votes[-1 if estimate.escalated else 0]
        self._finish(vote.choices, vote.deltas, estimate.usage, estimate)
        return estimate

    def _vote(self, pipeline: Pipeline, record: AnswerRecord | FieldsRecord) -> Job[_Vote]:
        groups: list[ModelPaths] = []

        def work() -> Job[Estimate]:
            groups.extend((yield from record.model_paths(pipeline)))
            return (yield from record.finish(pipeline, groups))

        estimate = yield from own_estimate(pipeline, record, work())
        reader = groups[0].reader
        written = [path.written for path in groups[0].paths if path.written]

        def rank(i: int) -> tuple[Any, ...]:
            path = estimate.paths[i]
            disagrees = path.answer != estimate.answer
            return disagrees, written[i].is_cut_off, path.status == "forced", -(path.logprob or 0)

        order = sorted(range(len(written)), key=rank) if estimate.answer else range(len(written))
        found = yield from choices(reader, [written[i] for i in order[: self._chat.n]], self._chat)
        return _Vote(estimate, found, self._deltas(reader, pipeline.sampling))

    def checked(self, pipeline: Pipeline, sampling: Sampling) -> Job[Estimate]:
        """The reply is what the model writes for the request as it is."""
        chat = self._chat
        record = chat.record(with_context=False)
        if isinstance(record, FieldsRecord) and not record.schema.is_optional:
            record.schema.grammar()
        reader = record.reader(pipeline.method.members[0])
        deltas = self._deltas(reader, sampling)
        writer = reader.writer(sampling, True, deltas.hear if chat.stream else None)
        seeds = sampling.model_copy(update={"n_paths": chat.n}).path_seeds(reader.prompt.tokens)
        replies = yield from writer.write(seeds, may_be_empty=True)
        found = yield from choices(reader, replies, chat)
        if chat.stream:  # so that a reply's end does not wait for the check
            for choice in found:
                deltas.finish(choice)

        (first,), _ = completions.parse(found[:1])
        estimate = yield from self._check(pipeline, first)
        usage = Usage(len(reader.prompt.tokens), sum(reply.draws for reply in replies))
        self._finish(found, deltas, usage, estimate)
        return estimate

    def relayed(self, pipeline: Pipeline, upstream: Upstream, request: Json) -> Job[Estimate]:
        """The reply is another server's, to the request as it came."""
        ours = (*OF_THE_CHECK, "context")
        body = {name: value for name, value in request.items() if name not in ours}
        heard = Heard(self._send, self._head["model"])
        try:
            yield submit(upstream.relay(body | {"model": upstream.model}, heard.hear))
        except SamplerError:
            if not heard.is_finished:
                raise
        estimate = yield from self._check(pipeline, heard.first_reply())
        for chunk in heard.held:
            self._send(self._with_estimate(chunk, estimate))
        return estimate

    def _record(self, pipeline: Pipeline) -> Job[AnswerRecord | FieldsRecord]:
        """A chat gets our instruction only if the model finds that it names no format of its own.

        If the policy was fitted on questions, a chat with one user message is put as a question.
        """
        chat = self._chat
        policy = pipeline.policy
        record = chat.record()
        if isinstance(record, FieldsRecord):
            return record

        is_lone = [message.get("role") for message in chat.messages] == ["user"]
        form = "images" if record.question.images else "text"
        is_a_question = is_lone and policy is not None and policy.settings.get("prompt") == form
        may_be_instructed = is_a_question or pipeline.settings["template"] == "instruction"
        member = pipeline.method.members[0]
        if may_be_instructed and (yield from names_a_format(member, chat.requests())):
            return record
        if is_a_question:
            return AnswerRecord(record.question._replace(prompt=chat.requests()))
        return AnswerRecord(record.question)

    def _check(self, pipeline: Pipeline, reply: Completion) -> Job[Estimate]:
        """If the check fails, the client still gets its reply, and the estimate says why."""

        def job() -> Job[Estimate]:
            record = replace((yield from self._record(pipeline)), reply=reply)
            is_prose = not reply.calls and record.parts != FieldsRecord.kind_name
            if not (self._chat.context and is_prose):
                return (yield from estimate_of_any(pipeline, record))
            values = {
                "prompt": self._chat.messages if record.question.images else record.question.prompt,
                "context": self._chat.context,
                "reply": reply,
            }
            of_sentences = registry.record_for(Inputs(values, "sentences"))
            return (yield from estimate_of_any(pipeline, of_sentences))

        try:
            return (yield from pipeline.or_failure(job()))
        except SamplerError as error:
            return pipeline.failure(error)

    def _deltas(self, reader: PathReader, sampling: Sampling) -> Deltas:
        def send(choice: Json) -> None:
            self._send(self._head | {"choices": [choice]})

        return Deltas(reader, sampling.stop or (), send)

    def _finish(
        self, found: list[Json], deltas: Deltas, usage: Usage | None, estimate: Estimate
    ) -> None:
        counts = vars(usage or Usage(0, 0))
        totals = counts | {"total_tokens": sum(counts.values())}
        last: list[Json] = [{"choices": found, "usage": totals}]
        if self._chat.stream:
            last = []
            for choice in found:
                deltas.finish(choice)
                end = {"index": choice["index"], "finish_reason": choice["finish_reason"]}
                last.append({"choices": [end | {"delta": {}, "logprobs": None}]})
            if self._chat.stream_options and self._chat.stream_options.include_usage:
                last.append({"choices": [], "usage": totals})
        for chunk in last:
            self._send(self._with_estimate(self._head | chunk, estimate))

    def _with_estimate(self, chunk: Json, estimate: Estimate) -> Json:
        """Some clients drop unknown fields, so the first choice has a copy with no paths.

        OpenAI's stream helper keeps what is in a delta, and LangChain what is in `logprobs`.
        It would add up anything in `usage`.
        """
        whole = estimate.to_dict()
        copy: Json = {"estimate": whole | {"paths": []}}

        def with_copy(choice: Json) -> Json:
            if "delta" in choice:
                return choice | {"delta": choice["delta"] | copy}
            logprobs = choice.get("logprobs") or {"content": None}
            return choice | {"logprobs": logprobs | copy} if self._is_for_a_framework else choice

        found = [one if one.get("index") else with_copy(one) for one in chunk["choices"]]
        return chunk | {"choices": found, "estimate": whole}
