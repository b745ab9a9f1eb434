"""What a policy reads of a field."""

from typing import Any

from pyuqfast.calibration import features
from pyuqfast.calibration.confidence import NULL_TERM, PART_TERM, Features
from pyuqfast.calibration.parts import Parts
from pyuqfast.estimate import Field
from pyuqfast.kinds.fields.grading import LEFT_OUT
from pyuqfast.kinds.fields.leaves import general_name
from pyuqfast.measures.catalog import OPTIONAL_MEASURES


class FieldParts(Parts):
    noun = "fields"
    grouped_by = "field"
    feature_names = ("is_null", *OPTIONAL_MEASURES)

    def features(self, part: Field, name: Any) -> Features:
        found = features.of_mean(part.mean)
        found |= features.squashed(part.measures, OPTIONAL_MEASURES)
        found |= features.of_probe(part.measures)
        # Each field is hard in its own way, and so is knowing that it has no value.
        found[PART_TERM + general_name(name)] = 1.0
        if part.value is None:
            found[NULL_TERM + general_name(name)] = 1.0
        found["vote_share"] = part.vote_share or 0.0
        found["is_null"] = float(part.value is None)
        return found

    def group_of(self, name: Any) -> str:
        """All the items of a list count as one field."""
        return general_name(name).removesuffix(LEFT_OUT)
