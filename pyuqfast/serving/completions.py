"""The jobs behind a chat completion. Each sends its reply as JSON: whole, or chunk by chunk."""

import secrets
import time
from dataclasses import replace
from typing import Any

from pyuqfast.engine.remote.connection import submit
from pyuqfast.engine.remote.upstream import Upstream
from pyuqfast.engine.requests import Job
from pyuqfast.errors import SamplerError
from pyuqfast.estimate import Estimate, Usage
from pyuqfast.kinds.answer import model_reading
from pyuqfast.kinds.answer.record import AnswerRequest
from pyuqfast.kinds.base import question_of
from pyuqfast.kinds.fields.record import FieldsRequest
from pyuqfast.kinds.paths_record import PathsRequest
from pyuqfast.method.groups import ModelPaths
from pyuqfast.method.read import PathReader
from pyuqfast.method.write import Writer
from pyuqfast.options import Sampling
from pyuqfast.pipeline.call import Call
from pyuqfast.records import completions
from pyuqfast.records.completions import Completion
from pyuqfast.records.rows import Record
from pyuqfast.registry import request_for
from pyuqfast.serving.chat import OF_THE_CHECK, Chat
from pyuqfast.serving.choices import Deltas, Json, Send, choices
from pyuqfast.serving.relay import Heard


class Reply:
    """One request's reply. Each of its jobs returns the estimate."""

    def __init__(self, chat: Chat, model: str, send: Send, *, is_for_a_framework: bool) -> None:
        self._chat, self._send, self._is_for_a_framework = chat, send, is_for_a_framework
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head |= {"model": model, "object": "chat.completion" + ".chunk" * bool(chat.stream)}

    def voted(self, call: Call) -> Job[Estimate]:
        """The choices are paths, each to its own end. The first gave the voted answer."""
        request, groups = replace((yield from self._request(call)), to_end=True), list[ModelPaths]()

        def work() -> Job[Estimate]:
            groups.extend((yield from request.model_paths(call.setup)))
            return (yield from request.finish(call.setup, groups))

        estimate = yield from call.job(request, work())
        reader, paths = groups[0].reader, groups[0].paths
        written = [path.written for path in paths if path.written]

        def rank(i: int) -> tuple[Any, ...]:
            path = estimate.paths[i]
            is_other, is_forced = path.answer != estimate.answer, path.status == "forced"
            return is_other, written[i].is_cut_off, is_forced, -(path.logprob or 0)

        order = sorted(range(len(paths)), key=rank) if estimate.answer else range(len(paths))
        replies = [written[i] for i in order[: self._chat.n]]
        found = yield from choices(reader, replies, self._chat)
        self._finish(found, self._deltas(reader, call.sampling), estimate.usage, estimate)
        return estimate

    def checked(self, call: Call, sampling: Sampling) -> Job[Estimate]:
        """The reply is what the model writes for the request as it is."""
        chat, question = self._chat, self._chat.question()._replace(has_own_format=True)
        if question.schema and not question.schema.is_optional:
            question.schema.grammar()
        reader = PathReader(call.pipeline.method.members[0], question)
        deltas = self._deltas(reader, sampling)
        writer = Writer(reader, sampling, True, deltas.hear if chat.stream else None)
        seeds = sampling.model_copy(update={"n_paths": chat.n}).path_seeds(reader.prompt.tokens)
        replies = yield from writer.write(seeds, may_be_empty=True)
        found = yield from choices(reader, replies, chat)
        for choice in found if chat.stream else ():  # so that its end does not wait for the check
            deltas.finish(choice)
        estimate = yield from self._check(call, completions.parse(found[:1])[0][0])
        usage = Usage(len(reader.prompt.tokens), sum(reply.draws for reply in replies))
        self._finish(found, deltas, usage, estimate)
        return estimate

    def relayed(self, call: Call, upstream: Upstream, request: Json) -> Job[Estimate]:
        """The reply is another server's, to the request as it came."""
        ours = (*OF_THE_CHECK, "context")
        body = {n: x for n, x in request.items() if n not in ours} | {"model": upstream.model}
        heard = Heard(self._send, self._head["model"])
        try:
            yield submit(upstream.relay(body, heard.hear))
        except SamplerError:
            if not heard.is_finished:
                raise
        estimate = yield from self._check(call, heard.first_reply())
        for chunk in heard.held:
            self._send(self._with_estimate(chunk, estimate))
        return estimate

    def _request(self, call: Call) -> Job[PathsRequest]:
        """A chat gets our instruction only if the model finds that it names no format of its own.

        A policy that was fitted on questions holds for a lone message, once it is put as one.
        """
        chat, policy = self._chat, call.pipeline.policy
        question = chat.question()._replace(
            context=question_of(Record(context=chat.context)).context
        )
        if question.schema:
            return FieldsRequest(question)
        is_lone = [message.get("role") for message in chat.messages] == ["user"]
        is_put = is_lone and policy is not None and policy.settings.get("prompt") == "text"
        if is_put or call.settings["template"] == "instruction":
            if (
                yield from model_reading.names_a_format(
                    call.pipeline.method.members[0], chat.requests()
                )
            ):
                return AnswerRequest(question._replace(has_own_format=True))
            question = question._replace(prompt=chat.requests()) if is_put else question
        return AnswerRequest(question)

    def _check(self, call: Call, reply: Completion) -> Job[Estimate]:
        """If the check fails, the client still gets its reply, and the estimate says why."""

        def job() -> Job[Estimate]:
            request, context = (
                replace((yield from self._request(call)), reply=reply),
                self._chat.context,
            )
            if context and not reply.calls and request.kind.get("parts") != "fields":
                record = Record(
                    prompt=request.question.prompt, context=context, reply=reply, sentences=True
                )
                return (yield from call.job(request_for(record)))
            return (yield from call.job(request))

        try:
            return (yield from call.or_failure(job()))
        except SamplerError as error:
            return call.failure(error)

    def _deltas(self, reader: PathReader, sampling: Sampling) -> Deltas:
        def send(choice: Json) -> None:
            self._send(self._head | {"choices": [choice]})

        return Deltas(reader, sampling.stop or (), send)

    def _finish(
        self, found: list[Json], deltas: Deltas, usage: Usage | None, estimate: Estimate
    ) -> None:
        counts = vars(usage or Usage(0, 0))
        last: list[Json] = [
            {"choices": found, "usage": counts | {"total_tokens": sum(counts.values())}}
        ]
        if self._chat.stream:
            for choice in found:
                deltas.finish(choice)
            ends = [{name: one[name] for name in ("index", "finish_reason")} for one in found]
            options = self._chat.stream_options
            with_usage: list[Json] = (
                [last[0] | {"choices": []}] if options and options.include_usage else []
            )
            last = [
                {"choices": [end | {"delta": {}, "logprobs": None}]} for end in ends
            ] + with_usage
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
