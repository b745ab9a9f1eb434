"""A short answer: it is found in each path, voted on, and scored under every path.

Other kinds and the entry points use only the names here.
"""

from pyuqfast.kinds.answer.calibration import AnswerParts
from pyuqfast.kinds.answer.extract import extract_answer
from pyuqfast.kinds.answer.grader import AnswerGrader
from pyuqfast.kinds.answer.model_reading import names_a_format
from pyuqfast.kinds.answer.reader import AnswerReader
from pyuqfast.kinds.answer.record import AnswerRecord
from pyuqfast.kinds.answer.texts import text_measures, vote
from pyuqfast.kinds.answer.view import AnswerView
from pyuqfast.kinds.base import Kind

__all__ = [
    "KIND",
    "AnswerReader",
    "AnswerRecord",
    "extract_answer",
    "names_a_format",
    "text_measures",
    "vote",
]

KIND = Kind(AnswerRecord, "short answers", AnswerParts(), AnswerView(), grader=AnswerGrader())
