"""What scoring adds to sampling on a server, and the rate with no model at all."""

import asyncio
import itertools
import json
import random
import subprocess
import sys
import time

import httpx2
import pytest

from benchmarks.report import OURS, Row
from pyuqfast import Scorer
from pyuqfast.kinds.answer.record import AnswerRecord
from pyuqfast.prompts.prompter import Question
from pyuqfast.scorer import pipeline_of

PATHS = 8


def test_scoring_beside_sampling_alone(benchmark, rows, pytestconfig):
    if not (url := pytestconfig.option.server) or not pytestconfig.option.questions:
        pytest.skip("give --server, the URL of a vLLM, and --questions")
    pipeline = pipeline_of(Scorer.from_server(url))
    call = pipeline.for_call({"n_paths": PATHS, "max_new_tokens": 256, "seed": 0})
    lines = pytestconfig.option.questions.read_text().splitlines()
    questions = (json.loads(line)["question"] for line in lines)

    async def sample_alone(groups, salt):
        """Paths of the same lengths, with no log-probabilities. The salt hides cached prompts."""
        async with httpx2.AsyncClient(timeout=None, limits=httpx2.Limits()) as client:

            async def post(prompt, length):
                body = {"model": call.settings["model"], "prompt": prompt, "max_tokens": length}
                body |= {"temperature": 0.7, "ignore_eos": True, "cache_salt": salt}
                (await client.post(f"{url}/v1/completions", json=body)).raise_for_status()

            paths = [(g.reader.prompt.tokens, path.sampled) for g in groups for path in g.paths]
            await asyncio.gather(*itertools.starmap(post, paths))

    def job(question):
        record = AnswerRecord(Question(question))
        groups = yield from record.model_paths(call)
        return (yield from record.finish(call, groups)), groups

    def both(count):
        jobs = [*map(job, itertools.islice(questions, count))]
        start = time.perf_counter()
        results = list(pipeline.run(jobs))
        middle = time.perf_counter()
        asyncio.run(sample_alone([group for _, (group,) in results], salt))
        assert not any(estimate.mean_bounds for estimate, _ in results)
        return middle - start, time.perf_counter() - middle

    salt = str(random.random())
    both(2)  # the server compiles, and caches the worked examples for each
    times = benchmark.pedantic(lambda: [both(32) for _ in range(2)])
    for contender, some in zip([OURS, "sampling alone"], zip(*times, strict=True), strict=True):
        rows.append(Row(f"64 questions of {PATHS} paths on a server", contender, sum(some)))


def test_no_model(benchmark, rows, tmp_path):
    rng, count = random.Random(0), 5000

    def reply(a, b):
        total = a * b + rng.choice([0, 0, 0, 1, 10])
        text = f"Each of the {a} crates holds {b} pears. To find how many there are in all, we "
        text += f"multiply: {a} * {b} = {total}. So there are {total} pears. The answer is {total}."
        return {
            "index": 0,
            "message": {"role": "assistant", "content": text},
            "finish_reason": "stop",
        }

    with (source := tmp_path / "log.jsonl").open("w") as file:
        for _ in range(count):
            a, b = rng.randrange(2, 999), rng.randrange(2, 999)
            print(
                json.dumps({"choices": [reply(a, b) for _ in range(PATHS)], "gold": a * b}),
                file=file,
            )
    (first := tmp_path / "first.jsonl").write_text(source.read_text().partition("\n")[0])

    def seconds(path):
        (output := tmp_path / "out.jsonl").unlink(missing_ok=True)
        start = time.perf_counter()
        command = [sys.executable, "-m", "pyuqfast", "run", path, "--no-model", "-o", output]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    times = benchmark.pedantic(lambda: [min(seconds(p) for _ in range(3)) for p in (first, source)])
    rows.append(Row("`run --no-model`, one record", OURS, times[0]))
    rows.append(Row(f"`run --no-model`, {count:,} records of {PATHS} paths", OURS, times[1]))
