"""A small fifth kind: how likely the model finds each of some named texts after a prompt.

A record has `texts`, and its `gold` says of each whether it is a good one.
"""

import json
import math
from dataclasses import dataclass
from statistics import fmean

from pyuqfast import Estimate, Field
from pyuqfast._digests import digest_of_input
from pyuqfast.engine.requests import TokenStatsRequest
from pyuqfast.errors import InputError
from pyuqfast.kinds.base import Grade, Kind, Record, question_in
from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.prompts.prompter import Question
from pyuqfast.records.rows import decoded
from pyuqfast.views import Span, View


@dataclass(frozen=True)
class FluencyRecord(Record):
    question: Question
    texts: dict[str, str]

    kind_name = "fluency"
    own_columns = ("texts",)

    @classmethod
    def of(cls, inputs):
        texts = inputs.get("texts", lambda cell: decoded(cell, "{"))
        if not (isinstance(texts, dict) and texts):
            raise InputError("`texts` must be an object of texts by name.", "texts")
        return cls(question_in(inputs), texts)

    @property
    def input_digest(self):
        return digest_of_input(self.question.prompt, self.texts)

    def run(self, pipeline):
        prompt = PromptTokens(pipeline.method.members[0], self.question)
        tokens = [prompt.vocabulary.encode(text) for text in self.texts.values()]
        rows = yield TokenStatsRequest(prompt.prompt.tokens, [()] * len(tokens), tokens)
        fields = {
            name: Field(value=text, mean=math.exp(fmean(token.logprob for token in row)))
            for (name, text), row in zip(self.texts.items(), rows, strict=True)
        }
        return Estimate(answer=json.dumps(self.texts), fields=fields)

    def grade(self, pipeline, estimate, truth):
        return Grade(all(truth.values()), truth, truth)


class FluencyView(View):
    noun = "text"

    def summary(self, estimate):
        best = max(estimate.fields, key=lambda name: estimate.fields[name].mean)
        return f"The most fluent is {best}"

    def headline(self, estimate):
        return [[Span(self.summary(estimate), "answer")]]


FLUENCY = Kind(FluencyRecord, "the fluency of texts", view=FluencyView())
