"""Fields, sentences and awaited calls, each in turns with what it is compared with."""

import asyncio
import functools
import itertools
import json

import pytest
import torch

from benchmarks.report import OURS
from benchmarks.workloads import problems
from pyuqfast import Engine, Scorer

pytestmark = pytest.mark.long


def records_in(path):
    if not path:
        pytest.skip("needs --typed or --replies")
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_all_fields_against_sampling_alone(in_turns, loaded, pytestconfig):
    records = records_in(pytestconfig.option.typed)[: (pytestconfig.option.count or 12) + 1]
    scorer, engine, how = Scorer(*loaded), Engine(loaded[0]), {"n_paths": 8, "seed": 0}

    def typed(record):
        assert scorer.ask(record["messages"], schema=record["schema"], **how).fields

    def plain(record):
        prompt = loaded[1].apply_chat_template(record["messages"], add_generation_prompt=True)
        engine.sample(prompt["input_ids"], max_new_tokens=96, **how)

    in_turns("Five fields, 8 paths", {OURS: typed, "sampling alone": plain}, records)


@pytest.mark.parametrize("paths", ["sampled", "given"])
def test_ten_times_the_fields(in_turns, loaded, paths):
    """Sampled paths share their first fields, which flatters the small case. Given ones do not."""
    scorer = Scorer(*loaded, prefix_cache_tokens=0)
    chat = [{"role": "user", "content": "Say which numbers are even, as JSON."}]

    def run(count, seed):
        fields = {f"is_{i}_even": {"type": "boolean"} for i in range(count)}
        schema = {"type": "object", "properties": fields, "required": [*fields]}
        if paths == "sampled":
            estimate = scorer.ask(chat, schema=schema, n_paths=8, seed=seed)
        else:
            objects = (dict.fromkeys(fields, bool(i % 2)) for i in range(8))
            texts = [f"Try {i}: {json.dumps(one)}" for i, one in enumerate(objects)]
            estimate = scorer.score(chat, texts, schema=schema)
        assert len(estimate.fields) == count

    contenders = {f"{count} fields": functools.partial(run, count) for count in (5, 50)}
    in_turns(f"More fields, in 8 {paths} paths", contenders, range(3))


def test_six_replies_against_plain_passes(in_turns, loaded, plain, pytestconfig):
    model, tokenizer, records = plain, loaded[1], records_in(pytestconfig.option.replies)
    groups = ([*some] for _, some in itertools.groupby(records, lambda record: record["context"]))
    groups = [some for some in groups if len(some) == 6][: (pytestconfig.option.count or 3) + 1]
    scorer = Scorer(*loaded)

    @torch.inference_mode()
    def logprobs(question, reply):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        own = tokenizer.encode(reply, add_special_tokens=False)
        tokens = torch.tensor([prompt + own], device=model.device)
        logits = model(tokens, logits_to_keep=len(own) + 1, use_cache=False).logits[0, :-1]
        return logits.float().log_softmax(-1)[range(len(own)), own]

    def plain(some):
        for one in some:
            logprobs(f"{one['context']}\n\n{one['question']}", one["reply"])
            logprobs(one["question"], one["reply"])

    alone = Scorer(*loaded, checker=None)
    contenders = {OURS: lambda some: [*scorer.check_sentences_many(some)]}
    contenders["with no checker"] = lambda some: [*alone.check_sentences_many(some)]
    in_turns("Six replies to one context", contenders | {"transformers": plain}, groups)


def test_ten_times_the_sentences(in_turns, loaded):
    scorer, texts = (
        Scorer(*loaded, prefix_cache_tokens=0, checker=None),
        [q for q, _ in problems(64)],
    )

    def check(count):
        reply = " ".join(f"Box {i} holds {i % 7} red pens." for i in range(count))
        return lambda n: scorer.check_sentences(
            "Sum up.", reply, context=" ".join(texts[n : n + 8])
        )

    in_turns("More sentences", {"10 sentences": check(10), "100 sentences": check(100)}, range(3))


def test_awaited_calls_against_ask_many(in_turns, loaded):
    scorer, questions = Scorer(*loaded), [question for question, _ in problems(64)]
    how = {"n_paths": 4, "max_new_tokens": 48, "seed": 0}

    async def gathered(some):
        return await asyncio.gather(*(scorer.aask(question, **how) for question in some))

    other = Scorer(*loaded)  # with a prefix cache of its own
    contenders = {"ask_many": lambda some: [*other.ask_many(some, **how)]}
    contenders["aask, gathered"] = lambda some: asyncio.run(gathered(some))
    in_turns("16 questions", contenders, [questions[i : i + 16] for i in range(0, 64, 16)])
