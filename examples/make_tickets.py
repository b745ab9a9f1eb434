"""Writes the made-up tickets and the question that docs/loop.md works on.

python examples/make_tickets.py
"""

import csv
import itertools
import json
import random
from pathlib import Path

PATTERNS = {
    "billing": ["I was billed twice for my {}.", "The invoice for my {} has the wrong price."],
    "shipping": ["My {} has not been delivered yet.", "When will you ship my {}?"],
    "repair": ["My {} is broken and needs fixing.", "My {} stopped working after a week."],
}
THINGS = ["lamp", "kettle", "laptop", "bicycle", "printer", "watch", "camera", "heater", "phone"]
THINGS += ["blender", "radio", "drill", "toaster", "tablet", "scooter", "fan", "clock", "speaker"]
NEW_TOPIC = [
    "How do I apply for a job with you?",
    "Are you hiring drivers?",
    "Where do I send a CV?",
]
QUESTION = {"type": "choice", "instructions": "Which team handles this?", "criteria": [*PATTERNS]}

teams = {
    opening + pattern.format(thing): team
    for team, patterns in PATTERNS.items()
    for opening, pattern, thing in itertools.product(["", "Hello. "], patterns, THINGS)
}
tickets = random.Random(0).sample(list(teams), len(teams))
later = tickets[180:] + [
    opening + text for opening in ("", "Hi. ", "Hello. ") for text in NEW_TOPIC
]

for name, texts in ("tickets.csv", tickets[:180]), ("next_month.csv", later):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([("id", "input"), *enumerate(texts, 1)])
Path("questions.json").write_text(json.dumps({"team": QUESTION}))
