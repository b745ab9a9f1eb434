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
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team handles this?", "criteria": [*PATTERNS]}
}

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
scorer = Scorer.from_pretrained(model)
graded = [
    (pattern.format(thing), team)
    for team, patterns in PATTERNS.items()
    for pattern, thing in itertools.product(patterns, THINGS)
]
estimates = list(scorer.decide_many((ticket for ticket, _ in graded), QUESTIONS))
policy = Policy.fit(estimates, [{"team": team} for _, team in graded], risk=0.3)
print(f"On {len(graded)} graded tickets, the policy answers {policy.coverage:.0%}.")

new = ["My sofa was never delivered.", "Why was my card billed twice?", "Hello, is anyone there?"]
for ticket, estimate in zip(new, scorer.decide_many(new, QUESTIONS), strict=True):
    team = policy.apply(estimate).decisions["team"]
    print(f"{ticket:<32}{'a person' if team.abstain else team.value:<10}{team.confidence:.2f}")
