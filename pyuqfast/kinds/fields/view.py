"""Shows a JSON reply and its fields."""

from pyuqfast.views import View


class FieldsView(View):
    noun = "field"
