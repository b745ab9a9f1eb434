"""A probe with random weights, and a question for it."""

import numpy as np

from pyuqfast import Probe, Scorer
from pyuqfast.calibration.probing.fitted import SETTINGS, Fitted, question_digest

QUESTION = "Is the result football?"
PATHS = [
    " So the answer is 18. Or",
    " It is foot. The answer is 18.",
    " Q The answer is 5.",
    " hard to say",
]


def random_probe(model, tokenizer, seen=(), **options):
    settings = Scorer(model, tokenizer, **{"template": None} | options).score("Q", PATHS).settings
    weights = np.random.default_rng(0).normal(0, 0.05, (model.config.hidden_size, 2))
    digests = np.array([*map(question_digest, seen)], np.int64)
    kept = {name: settings[name] for name in ("model", *SETTINGS) if name in settings}
    return Probe._of(Fitted([1], weights.astype(np.float32), 0.3, digests, kept, {}))
