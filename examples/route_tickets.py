"""Routes support tickets to a team, and abstains so that few are routed wrongly.

    python examples/route_tickets.py [MODEL]

The tickets are made up from a few patterns. Use a few hundred of your own graded ones.
"""

import itertools
import sys

from pyuqfast import Policy, Scorer

PATTERNS = {
    "billing": ["I was billed twice for my {}.", "The invoice for my {} has the wrong price."],
    "shipping": ["My {} has not been delivered yet.", "When will you ship my {}?"],
    "repair": ["My {} is broken and needs fixing.", "My {} stopped working after a week."],
}
THINGS = ["lamp", "kettle", "laptop", "bicycle", "printer", "watch", "camera", "heater", "phone"]
THINGS += ["blender", "radio", "drill", "toaster", "tablet", "scooter", "fan", "clock", "speaker"]
OPTIONS = {"n_paths": 3, "max_new_tokens": 24, "seed": 0}

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
scorer = Scorer.from_pretrained(model, labels=list(PATTERNS))
graded = [
    (pattern.format(thing), team)
    for team, patterns in PATTERNS.items()
    for pattern, thing in itertools.product(patterns, THINGS)
]
estimates = list(scorer.ask_many((ticket for ticket, _ in graded), **OPTIONS))
correct = [estimate.answer == team for estimate, (_, team) in zip(estimates, graded, strict=True)]
policy = Policy.fit(estimates, correct, risk=0.3)
print(f"Accuracy {sum(correct) / len(correct):.0%}; the policy answers {policy.coverage:.0%}.")

new = ["My sofa was never delivered.", "Why was my card billed twice?", "Hello, is anyone there?"]
decided = [policy.apply(estimate) for estimate in scorer.ask_many(new, **OPTIONS)]
for ticket, estimate in zip(new, decided, strict=True):
    print(f"{ticket:<32}{'a person' if estimate.abstain else estimate.answer:<10}{estimate}")
