"""Times workloads in a process of their own, with whichever pyuqfast this Python has installed.

    python -P benchmarks/worker.py MODEL [DTYPE|default [QUANTIZE]]

Each line of input is a method of `Work` and its arguments, as JSON. Each line of output has its
seconds, the memory that it added, and the process's peak memory.
"""

import json
import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # last, so that the checkout hides no install

from benchmarks import measure
from benchmarks.workloads import FULL, TEMPERATURE, Size, request, with_examples
from pyuqfast import Engine, Scorer
from pyuqfast.engine.models import loading


class Work:
    def __init__(self, name: str, dtype: str = "default", *quantize: str) -> None:
        asked_dtype = None if dtype == "default" else dtype
        model, tokenizer = loading.load(name, "cpu", asked_dtype, None, None, *quantize)
        self.model, self._rng = loading.adopt(model), random.Random(0)
        self._engine, self._scorer = Engine(model, draft_rows=0), Scorer(model, tokenizer)
        self.sample(8, 2, 2)

    def score(self) -> None:
        prompt, paths, answer = request(FULL, self.model.config.vocab_size, self._rng)
        self._engine.score(prompt, paths, [answer])

    def sample(self, prompt: int, paths: int, tokens: int) -> None:
        """With no drafts, which gain nothing on random tokens."""
        prefix = request(Size(prompt), self.model.config.vocab_size, self._rng)[0]
        options = {"max_new_tokens": tokens, "temperature": TEMPERATURE, "stop_token_ids": ()}
        self._engine.sample(prefix, n_paths=paths, **options)

    def ask(self, questions: list[str], paths: int, tokens: int) -> int:
        """Returns the tokens that were drawn."""
        how = {"n_paths": paths, "max_new_tokens": tokens, "seed": 0}
        estimates = self._scorer.ask_many(map(with_examples, questions), **how)
        return sum(estimate.usage.completion_tokens for estimate in estimates)


def main() -> None:
    work, highest, results = Work(*sys.argv[1:]), 0, []
    for line in sys.stdin:
        (name, arguments), highest = json.loads(line), max(highest, measure.status_bytes("VmHWM"))

        def run(name=name, arguments=arguments):
            results.append(getattr(work, name)(*arguments))

        with measure.peak_memory(work.model.device) as added:
            seconds = measure.seconds(run, work.model.device)
        highest = max(highest, measure.status_bytes("VmHWM"))
        print(json.dumps([seconds, added.bytes, highest, results[-1]]), flush=True)


if __name__ == "__main__":
    main()
