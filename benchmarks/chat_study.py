"""How often a chat with no format instruction gets an answer, and how often that is right.

python -m benchmarks.chat_study [open-ended] [replies] [factual] [look-ups] [--model NAME]
"""

import argparse
import warnings
from collections.abc import Iterable
from statistics import fmean, median
from typing import Any

from benchmarks.study.chats import FACTUAL, LOOK_UPS, OPEN_ENDED, REPLIES
from pyuqfast import Estimate, Scorer
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.grading import Gold


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def show_accuracy(name: str, estimates: Iterable[Estimate], golds: Iterable[Any]) -> None:
    pairs = list(zip(estimates, golds, strict=True))
    wrong = [(e.answer, gold) for e, gold in pairs if not Gold(gold, Extractor()).accepts(e)]
    print(f"{name}: {len(pairs) - len(wrong)} of {len(pairs)} right. Wrong: {wrong}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=["open-ended", "replies", "factual", "look-ups"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*gave no answer of their own")
    scorer, how = Scorer.from_pretrained(options.model), {"max_new_tokens": 256, "seed": 0}
    if "open-ended" in options.sets:
        found = list(scorer.ask_many(map(chat, OPEN_ENDED), n_paths=2, **how))
        answered = {text: e.answer for text, e in zip(OPEN_ENDED, found, strict=True) if e.answer}
        print(f"Open-ended: {len(answered)} of {len(found)} have an answer. {answered}", flush=True)
    if "replies" in options.sets:
        asked = [*scorer.ask_many([chat(question) for question, *_ in REPLIES], n_paths=8, **how)]
        right, wrong = (
            [*scorer.check_many([(chat(x[0]), x[i]) for x in REPLIES], n_paths=8, **how)]
            for i in (1, 2)
        )
        for name, found in ("ask", asked), ("check of a right reply", right):
            means, shares = ([getattr(e, x) or 0 for e in found] for x in ("mean", "vote_share"))
            print(f"{name}: median mean {median(means):.2f}, mean vote_share {fmean(shares):.2f}")
            print(
                "  Lowest:",
                [(e.answer, round(x, 2)) for e, x in zip(found, means, strict=True) if x < 0.5],
            )
        passed = [(e.answer, e.mean) for e in wrong if e.mean is None or e.mean >= 0.1]
        print(f"Wrong replies with a mean under 0.1: {len(wrong) - len(passed)}. Others: {passed}")
    if "factual" in options.sets:
        found = list(scorer.ask_many(map(chat, FACTUAL), n_paths=8, **how))
        show_accuracy("Factual", found, FACTUAL.values())
    if "look-ups" in options.sets:
        golds = [gold for *_, gold in LOOK_UPS]
        records = [{"context": passage, "question": question} for passage, question, _ in LOOK_UPS]
        show_accuracy("Look-ups in a context", scorer.ask_many(records, n_paths=4, **how), golds)
        chats = [chat(f"{passage}\n\n{question}") for passage, question, _ in LOOK_UPS]
        show_accuracy("Look-ups as chats", scorer.ask_many(chats, n_paths=4, **how), golds)


if __name__ == "__main__":
    main()
