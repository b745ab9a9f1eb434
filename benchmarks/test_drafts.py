"""One question at a time, with drafts and without, in turns. Give --questions for real ones."""

import json
import random
import statistics
import time
from itertools import islice

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import measure
from benchmarks.report import OURS, Row
from benchmarks.test_engine import vllm_worker
from benchmarks.workloads import TEMPERATURE, problems, request
from pyuqfast import Engine, Scorer
from pyuqfast.engine.local.drafts import Drafts
from pyuqfast.engine.local.readout import DRAWN, Draw
from pyuqfast.engine.local.runner import Pass, Runner
from pyuqfast.engine.local.sample_task import SampleTask
from pyuqfast.kinds.answer.record import AnswerRecord
from pyuqfast.prompts.prompter import Question

NO_DRAFTS = "draft_rows=0"
OPTIONS = {"max_new_tokens": 256, "seed": 0}
WARM_UP = "What is 2 + 3?"


@pytest.fixture
def questions(pytestconfig):
    if path := pytestconfig.option.questions:
        return [json.loads(line)["question"] for line in path.read_text().splitlines()]
    return [question for question, _ in problems(64)]


def scorers(loaded, rows=None):
    both = {OURS: Scorer(*loaded, draft_rows=rows), NO_DRAFTS: Scorer(*loaded, draft_rows=0)}
    for scorer in both.values():
        assert scorer.ask(WARM_UP, n_paths=1, seed=0).status != "error"
    return both


def tokens_in(estimate, tokenizer):
    return sum(len(tokenizer.encode(path.text)) for path in estimate.paths)


@pytest.mark.parametrize("paths", [1, 4])
def test_one_question(benchmark, rows, loaded, questions, paths, pytestconfig):
    """In 16 bits, rounding turns some paths. So times are scaled to one number of tokens."""
    both, some = scorers(loaded), questions[: pytestconfig.option.count or 8]
    totals = {name: [0.0, 0] for name in both}

    def take_turns():
        for question in some:
            for name, scorer in both.items():
                start = time.perf_counter()
                estimate = scorer.ask(question, n_paths=paths, **OPTIONS)
                totals[name][0] += time.perf_counter() - start
                totals[name][1] += tokens_in(estimate, loaded[1])

    benchmark.pedantic(take_turns)
    typical = totals[NO_DRAFTS][1] / len(some)
    work = f"ask, one question, {paths} x {typical / paths:.0f} tokens"
    rows += [Row(work, name, s / tokens * typical) for name, (s, tokens) in totals.items()]


def test_one_question_beside_vllm(benchmark, rows, loaded, questions, pytestconfig):
    """The same prompts, and four paths of 96 tokens from each. Only the sampling is timed."""
    model, tokenizer = loaded
    member = Scorer(model, tokenizer)._pipeline.method.members[0]
    prompts = [AnswerRecord(Question(x)).reader(member).prompt.tokens for x in questions[:7]]

    def ours(engine):
        options = {"temperature": TEMPERATURE, "stop_token_ids": ()}
        return lambda prompt: engine.sample(prompt, n_paths=4, max_new_tokens=96, **options)

    def enter(name, sample):
        sample(prompts[0])
        seconds = measure.seconds(lambda: [*map(sample, prompts[1:])], model.device)
        rows.append(Row("One real question, 4 x 96 tokens", name, seconds / len(prompts[1:])))

    def run():
        for name, mode in ("vLLM", "eager"), ("vLLM, n-gram drafts", "ngram"):
            with vllm_worker(pytestconfig.option, model, mode) as call:
                enter(name, lambda prompt: call("sample", prompt, 4, 96, TEMPERATURE))
        enter(OURS, ours(Engine(model)))
        enter(NO_DRAFTS, ours(Engine(model, draft_rows=0)))

    benchmark.pedantic(run)


@pytest.mark.long
def test_steps_and_host_time(benchmark, loaded, questions, monkeypatch, pytestconfig, capsys):
    """The model samples all paths in one batch. A tiny one then repeats them, for each question.

    That counts the model's own steps, since a path's token depends only on its quantile.
    """
    (model, tokenizer), tokens, draw = loaded, {}, Draw.__call__
    questions = questions[: pytestconfig.option.count or 30]

    def record(kind, logits, rows, quantiles, *more):
        columns = draw(kind, logits, rows, quantiles, *more)
        tokens.update(zip(quantiles.tolist(), columns[DRAWN].tolist(), strict=True))
        return columns

    def repeat(kind, logits, rows, quantiles, *more):
        return {DRAWN: torch.tensor([tokens.get(quantile, 0) for quantile in quantiles.tolist()])}

    monkeypatch.setattr(Draw, "__call__", record)
    real = [*Scorer(*loaded, draft_rows=0).ask_many(questions, n_paths=16, **OPTIONS)]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    tiny = LlamaConfig(vocab_size=model.config.vocab_size, num_hidden_layers=1, **sizes)
    monkeypatch.setattr(Draw, "__call__", repeat)
    tiny = LlamaForCausalLM(tiny), tokenizer
    both = {OURS: Scorer(*tiny, draft_rows=64), NO_DRAFTS: Scorer(*tiny, draft_rows=0)}
    steps, passes, run = {}, [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *given: passes.append(1) or run(*given))

    def timed(function, times):
        def wrapper(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            times.append(time.perf_counter() - start)
            return result

        return wrapper

    seconds = [], []
    monkeypatch.setattr(SampleTask, "_draft", timed(SampleTask._draft, seconds[0]))
    monkeypatch.setattr(Drafts, "kept", timed(Drafts.kept, seconds[1]))

    def count():
        for name, scorer in both.items():
            passes.clear()
            for question, expected in zip(questions, real, strict=True):
                paths = scorer.ask(question, n_paths=16, **OPTIONS).paths
                assert [path.text for path in paths] == [path.text for path in expected.paths]
            steps[name] = len(passes)

    benchmark.pedantic(count)
    host = sum(map(statistics.median, seconds)) * 1e3
    with capsys.disabled():
        print(f"\nSteps of ask, 16 paths, 64 rows: {steps}, {steps[NO_DRAFTS] / steps[OURS]:.2f}x")
        print(f"Drafting takes the host {host:.3f} ms a step")


@pytest.mark.long
@pytest.mark.parametrize("work", ["a full ask_many", "SAMPLE on random tokens"])
def test_what_drafts_cost_where_they_do_not_help(benchmark, rows, loaded, size, questions, work):
    model, rng = loaded[0], random.Random(0)
    engines = {OURS: Engine(model), NO_DRAFTS: Engine(model, draft_rows=0)}
    both, times = scorers(loaded), {name: [] for name in engines}

    def run(name, prompt):
        if "ask_many" in work:
            return [
                *both[name].ask_many(islice(questions, 32), n_paths=4, max_new_tokens=48, seed=0)
            ]
        options = {"max_new_tokens": size.path_tokens, "stop_token_ids": (), "seed": 0}
        return engines[name].sample(prompt, n_paths=size.paths, **options)

    def take_turns():
        prompt = request(size, model.config.vocab_size, rng)[0]
        for name in engines:
            times[name].append(measure.seconds(lambda: run(name, prompt), model.device))  # noqa: B023

    benchmark.pedantic(take_turns, rounds=3)
    rows += [Row(f"With drafts and without: {work}", n, min(t)) for n, t in times.items()]


@pytest.mark.long
def test_a_step_of_64_rows_against_one_of_16(timed, loaded, size):
    engine = Engine(loaded[0])
    runner, model = engine._executor._runner, engine._executor.model
    tree = runner.store.tree
    end = tree.walk(-1, range(size.prompt))[-1]
    ways = [tree.walk(end, [path] * (size.path_tokens // 2 + 4)) for path in range(size.paths)]
    with model.inference():
        runner.run(Pass(tree.to_forward([way[-1] for way in ways]), []), [])
        for depth in 1, 4:
            nodes = [node for way in ways for node in way[-depth:]]
            one = Pass(nodes, [*range(len(nodes))])
            timed("A step's pass", f"{len(nodes)} rows", lambda: runner.run(one, []), rounds=9)  # noqa: B023
