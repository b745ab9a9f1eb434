"""The server against the library's own batch call, and under overload."""

import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.report import Row
from benchmarks.workloads import problems
from pyuqfast import Scorer
from tests.servers import metric, served

pytestmark = pytest.mark.long

QUEUE = 48


@pytest.fixture(scope="module")
def client(pytestconfig, loaded):
    dtype = str(loaded[0].dtype).removeprefix("torch.")
    options = ["--model", pytestconfig.option.model, "--device", pytestconfig.option.device]
    with served(
        "-m", "pyuqfast", "serve", *options, "--dtype", dtype, "--max-queue", str(QUEUE)
    ) as (_, client):
        yield client


def post_all(client, pairs, clients):
    def post(pair):
        return client.post("/v1/score", json={"question": pair[0], "paths": pair[1]})

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(post, pairs))


@pytest.mark.parametrize("name", ["score_many", "server, 32 clients"])
def test_throughput(timed, loaded, client, name):
    scorer, seeds = Scorer(*loaded), itertools.count(1)

    def run(pairs):
        if name == "score_many":
            return [estimate.mean for estimate in scorer.score_many(pairs)]
        return [reply.json()["mean"] for reply in post_all(client, pairs, 32)]

    pairs = list(problems(2))
    assert run(pairs) == pytest.approx([scorer.score(*pair).mean for pair in pairs], abs=0.05)
    work, here = "Serving, 96 questions x 4 paths", name == "score_many"
    timed(work, name, lambda: run(problems(96, next(seeds))), rounds=1, in_process=here)


@pytest.mark.parametrize("wave", [1, 2, 3])
def test_overload(benchmark, rows, client, wave):
    """In each wave, six times as many clients as the queue holds arrive at once."""
    start, pairs = time.perf_counter(), problems(6 * QUEUE, 10 + wave)
    replies = benchmark.pedantic(lambda: post_all(client, pairs, 6 * QUEUE))
    seconds, statuses = time.perf_counter() - start, Counter(r.status_code for r in replies)
    assert set(statuses) == {200, 429}
    name = f"wave {wave}: {statuses[200]} answered, {statuses[429]} told to retry"
    memory = int(metric(client, "process_resident_memory_bytes"))
    rows.append(
        Row("Overload, and the server's whole memory after it", name, seconds, None, memory)
    )
