"""A JSON reply or a call of tools. Each field is voted on and scored as a short answer is.

The entry points use only the names here.
"""

from pyuqfast.kinds.base import Kind
from pyuqfast.kinds.fields.calibration import FieldParts
from pyuqfast.kinds.fields.grader import FieldGrader
from pyuqfast.kinds.fields.reader import calls_schema
from pyuqfast.kinds.fields.record import FieldsRecord
from pyuqfast.kinds.fields.schema import MAX_CHARACTERS, Schema
from pyuqfast.kinds.fields.view import FieldsView

__all__ = ["KIND", "MAX_CHARACTERS", "FieldsRecord", "Schema", "calls_schema"]

KIND = Kind(
    FieldsRecord, "the fields of JSON replies", FieldParts(), FieldsView(), grader=FieldGrader()
)
