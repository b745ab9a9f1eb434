"""How far a token's log-probability in bfloat16 lies from float32's, on the same weights.

python -m benchmarks.precision_study GSM8K.jsonl MODEL [MODEL ...]

A quantised model has 8-bit products in bfloat16, and exact ones in float32.
"""

import json
from pathlib import Path

import torch
import typer

from pyuqfast import Engine
from pyuqfast.engine.models import loading

FIRST, TOKENS = 8, 600


def logprobs(name, dtype, texts):
    model, tokenizer = loading.load(name, "cpu", dtype, None)
    engine, tables = Engine(loading.adopt(model)), []
    for text in texts:
        tokens = tokenizer.encode(text)[:TOKENS]
        requests = [(tokens[:i], [[]], [[tokens[i]]]) for i in range(FIRST, TOKENS)]
        tables += engine.score_many(requests)
    return torch.cat(tables)


def main(problems: Path, names: list[str]) -> None:
    rows = [json.loads(line) for line in problems.read_text().splitlines()]
    solved = [f"{row['question']}\n{row['answer']}" for row in rows]
    texts = ["\n\n".join(solved[first : first + 12]) for first in (0, 20, 40)]
    for name in names:
        errors = logprobs(name, "bfloat16", texts) - logprobs(name, "float32", texts)
        mean, rms = errors.abs().mean(), errors.square().mean().sqrt()
        print(f"{name}: mean error {mean:.4f}, RMS error {rms:.4f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
