"""Yes and no, as people and spreadsheets write them."""

_VALUES = {
    **dict.fromkeys(["yes", "y", "true", "1", "1.0"], True),
    **dict.fromkeys(["no", "n", "false", "0", "0.0"], False),
}


def yes_or_no(value: object) -> bool | None:
    """Return None for a value that is neither."""
    return _VALUES.get(str(value).strip().casefold())
