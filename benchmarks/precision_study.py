"""How far a token's log-probability in bfloat16 lies from float32's, on the same weights.

python -m benchmarks.precision_study MODEL [MODEL ...]
"""

import torch
import typer

from benchmarks.workloads import problems
from pyuqfast import Engine
from pyuqfast.engine.models import loading

FIRST = 8


def logprobs(name, dtype):
    """Of one text's tokens: from one long pass, and from a pass for each token."""
    model, tokenizer = loading.load(name, "cpu", dtype, None)
    tokens = tokenizer.encode(" ".join(f"{q} {paths[0]}" for q, paths in problems(4)))
    places, model = range(FIRST, len(tokens)), loading.adopt(model)
    paths, answers = [tokens[FIRST:i] for i in places], [[tokens[i]] for i in places]
    together, engine = Engine(model).score(tokens[:FIRST], paths, answers).diagonal(), Engine(model)
    if dtype == "float32":
        return together
    return torch.stack(
        [together, torch.cat([engine.score(tokens[:i], [[]], [[tokens[i]]])[0] for i in places])]
    )


def main(names: list[str]) -> None:
    for name in names:
        errors = logprobs(name, "bfloat16") - logprobs(name, "float32")
        together, alone = errors.square().mean(1).sqrt().tolist()
        print(
            f"{name}: RMS error {together:.4f} in one pass, {alone:.4f} token by token", flush=True
        )


if __name__ == "__main__":
    typer.run(main)
