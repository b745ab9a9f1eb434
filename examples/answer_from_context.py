"""Answers questions from a given passage, and grades them against several accepted answers.

python examples/answer_from_context.py [MODEL]
"""

import json
import subprocess
import sys

RECORDS = [
    {
        "topic": "books",
        "context": "Tom Sawyer was written by Samuel Clemens, who used the pen name Mark Twain.",
        "question": "Who wrote Tom Sawyer?",
        "gold": ["Mark Twain", "Samuel Clemens"],
    },
    {
        "topic": "travel",
        "context": "This year's conference is held in São Paulo, in the second week of May.",
        "question": "In which city is the conference held?",
        "gold": ["Sao Paulo", "Sampa"],
    },
]

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
command = [sys.executable, "-m", "pyuqfast", "run", "-", "--model", model, "--keep", "topic"]
command += ["--answer-type", "text", "--n-paths", "6", "--max-new-tokens", "40", "--seed", "0"]
output = subprocess.check_output(command, input="\n".join(map(json.dumps, RECORDS)), text=True)
results = [json.loads(line) for line in output.splitlines()]
for result in results:
    print(result["input"]["topic"], result["answer"], result["mean"], result["correct"], sep=" | ")
