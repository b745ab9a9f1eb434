"""Shows a JSON reply and its fields."""

from pyuqfast.estimate import Estimate, Field
from pyuqfast.views import View

_MOST_SHOWN = 24


class FieldsView(View):
    noun = "field"

    def summary(self, estimate: Estimate) -> str:
        """The estimate's own statistics are its weakest field's, so each field's follow."""
        whole = super().summary(estimate)
        if len(estimate.fields) < 2:
            return whole
        fields = [f"{name} {_in_words(one)}" for name, one in estimate.fields.items()]
        more = [f"and {len(fields) - _MOST_SHOWN} more"] if len(fields) > _MOST_SHOWN else []
        return f"{whole}  By field: {'; '.join(fields[:_MOST_SHOWN] + more)}"


def _in_words(field: Field) -> str:
    share = next((x for x in (field.confidence, field.mean, field.vote_share) if x is not None), 0)
    return f"{share:.2f}{', abstain' if field.abstain else ''}"
