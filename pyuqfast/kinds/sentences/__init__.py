"""A long reply that should follow from its context. Each sentence is judged."""

from pyuqfast.kinds.base import Kind
from pyuqfast.kinds.sentences.calibration import SentenceParts
from pyuqfast.kinds.sentences.grader import SentenceGrader
from pyuqfast.kinds.sentences.migration import with_support_from_0_to_1
from pyuqfast.kinds.sentences.record import SentencesRecord
from pyuqfast.kinds.sentences.view import SentencesView

__all__ = ["KIND", "SentencesRecord"]

KIND = Kind(
    SentencesRecord,
    "sentences",
    SentenceParts(),
    SentencesView(),
    upgraded=with_support_from_0_to_1,
    grader=SentenceGrader(),
)
