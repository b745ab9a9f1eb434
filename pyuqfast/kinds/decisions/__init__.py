"""Typed questions about one input. Each option is scored by its name.

The entry points use only the names here.
"""

from pyuqfast.kinds.base import Kind
from pyuqfast.kinds.decisions.calibration import DecisionParts
from pyuqfast.kinds.decisions.cells import inputs_of_input
from pyuqfast.kinds.decisions.grader import DecisionGrader
from pyuqfast.kinds.decisions.questions import (
    MAX_QUESTIONS,
    Option,
    TypedQuestion,
    as_text,
    levels,
    parse_questions,
    typed_question,
)
from pyuqfast.kinds.decisions.record import DecisionsRecord
from pyuqfast.kinds.decisions.view import DecisionsView
from pyuqfast.options import Deciding

__all__ = [
    "KIND",
    "MAX_QUESTIONS",
    "Option",
    "TypedQuestion",
    "as_text",
    "inputs_of_input",
    "levels",
    "parse_questions",
    "typed_question",
]

KIND = Kind(
    DecisionsRecord,
    "decisions",
    DecisionParts(),
    DecisionsView(),
    options=(Deciding,),
    grader=DecisionGrader(),
)
