"""Votes on LaTeX answers, where equal formulas share their votes. Needs the `math` extra.

python examples/vote_on_formulas.py [MODEL]
"""

import sys

from pyuqfast import Scorer

QUESTION = r"What is $\sin(45^\circ)$?"
PATHS = [
    r"The legs are 1 and the hypotenuse is $\sqrt{2}$, so it is $\boxed{\frac{1}{\sqrt{2}}}$.",
    r"From the unit circle it is $\boxed{\dfrac{\sqrt{2}}{2}}$.",
    r"Its square is one half, so it is $\boxed{\sqrt{\frac12}}$.",
    r"It is half of the sine of a right angle: $\boxed{\frac{1}{2}}$.",
    r"It is $\boxed{0.5}$.",
]

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
scorer = Scorer.from_pretrained(model, answer_type="math")
given = scorer.score(QUESTION, PATHS)
print(given)  # three spellings of one value outvote the two that say 0.5
sampled = scorer.ask(r"Expand $3(x + 2)$.", n_paths=6, max_new_tokens=48, seed=0)
print(sampled)
