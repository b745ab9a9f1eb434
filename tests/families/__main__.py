"""Every causal type that transformers knows must equal plain passes, or be refused with the cause.

Run it with `make test-families`, or name some types: python -m tests.families llama mamba
"""

import random
import sys
import traceback
import warnings
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pyuqfast import Engine
from pyuqfast.options import Sampling
from tests.families.shrink import build
from tests.models import ids, plain_logprobs, plain_table

(PREFIX,), PATHS, ANSWERS = ids(9), ids(0, 3, 11, 30, 140, seed=1), ids(1, 3, seed=2)
TOLERANCE = 1e-4
# These have no cache that can be used. No other type may fall to the slowest backend.
PLAIN = {"camembert", "data2vec-text", "moshi", "openai-gpt", "recurrent_gemma", "rwkv", "xmod"}
PLAIN |= {"roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"}


def check_draws(engine, model):
    paths = engine.sample(PREFIX, n_paths=3, max_new_tokens=8, stop_token_ids=(), seed=0)
    for seed, path in zip(
        Sampling(n_paths=3, max_new_tokens=8, temperature=0.7, seed=0).path_seeds(PREFIX),
        paths,
        strict=True,
    ):
        stream = random.Random(seed)
        for n, token in enumerate(path):
            row = plain_logprobs(model, PREFIX + path[:n])[-1]
            edges = torch.cat([torch.zeros(1), (row / 0.7).softmax(-1).cumsum(0)])
            assert edges[token] - TOLERANCE <= stream.random() <= edges[token + 1] + TOLERANCE


def outcome(kind):
    try:
        model = build(kind)
        expected = plain_table(model, PREFIX, PATHS, ANSWERS)
        assert expected.isfinite().all(), "its own scores are not finite"
    except Exception as error:
        return "not built", repr(error)[:200]
    try:
        engine = Engine(model)
    except ValueError as error:
        return "refused", str(error)
    torch.testing.assert_close(
        engine.score(PREFIX, PATHS, ANSWERS), expected, atol=TOLERANCE, rtol=1e-5
    )
    check_draws(engine, model)
    cause = engine._executor.explain()["backend"] if engine.backend == "plain" else ""
    assert not cause or kind in PLAIN, cause
    return engine.backend, cause


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    kinds = defaultdict(list)
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            result, detail = outcome(kind)
        except Exception:
            result, detail = "FAILED", traceback.format_exc(-2)
        kinds[result].append(kind)
        print(f"{kind}: {result}. {detail}", flush=True)
    for result, names in kinds.items():
        print(f"\n{result} ({len(names)}): {', '.join(names)}")
    return "FAILED" in kinds


sys.exit(main())
