"""The instruction and the worked examples that ask a model for a short answer."""

import functools
import tomllib
from pathlib import Path

from pyuqfast.kinds.answer.extract import extractor_for
from pyuqfast.options import Answers
from pyuqfast.prompts.prompter import Instruction


@functools.lru_cache(64)
def instruction_for(options: Answers) -> Instruction:
    extractor = extractor_for(options)
    text = f'Reason step by step, then end with "{_ending(extractor.cue, "...")}"'
    heading = ""
    if extractor.labels:
        text += " The answer must be one of the labels."
        heading = f"Labels: {', '.join(extractor.labels)}\n"

    file = tomllib.loads(Path(__file__).with_name("examples.toml").read_text("utf-8"))
    answer_type = "label" if extractor.labels else extractor.answer_type

    def examples(use: str) -> list[tuple[str, str]]:
        chosen = (file["examples"][name] for name in file[use][answer_type])
        return [
            (one["question"], f"{one['reasoning']} {_ending(extractor.cue, one['answer'])}")
            for one in chosen
        ]

    is_needed = bool(options.cue or options.labels)
    return Instruction(text, heading, examples("plain"), examples("with_context"), is_needed)


def _ending(cue: str, answer: str) -> str:
    return f"{cue}{answer.strip('$')}}}" if cue.endswith("{") else f"{cue} {answer}."
