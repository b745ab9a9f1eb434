"""Checks of arguments, so that every entry point words a fault the same way."""

from collections.abc import Collection, Iterable, Iterator
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

from pyuqfast.errors import InputError, InputTypeError, TooLongError

# Beyond these, scaling a float32 logit by the temperature overflows.
_TEMPERATURES = (1e-20, 1e20)

# Refused before it is tokenised, which would take seconds. About a million tokens.
MAX_CHARACTERS = 4_000_000
MAX_PATHS = 4096


def input_error(error: Any) -> InputError:
    """The first fault in pydantic's ValidationError, as a sentence that names the field."""
    fault = error.errors()[0]
    name = str(fault["loc"][0]) if fault["loc"] else "body"
    if fault["type"] == "value_error":  # one of our own checks
        return InputError(str(fault["ctx"]["error"]), name)
    if fault["type"] in ("extra_forbidden", "missing"):
        cause = "is missing" if fault["type"] == "missing" else "is not an option here"
        return InputTypeError(f"{name} {cause}.", name)
    rule = fault["msg"].replace("Input should", "must").replace("a valid tuple", "a list")
    rule = rule.replace("greater than or equal to", "at least")
    rule = rule.replace("less than or equal to", "at most")
    kind = InputTypeError if fault["type"].endswith("_type") else InputError
    return kind(f"{name} {rule}, and it is {fault['input']!r:.80}.", name)


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f"{name} must be a whole number, not {type(value).__name__}.")
    if int(value) < least:
        raise InputError(f"{name} must be at least {least:,}, and it is {int(value):,}.")
    if most is not None and int(value) > most:
        raise InputError(f"{name} must be at most {most:,}, and it is {int(value):,}.")
    return int(value)


def real_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise InputTypeError(f"{name} must be a number, not {type(value).__name__}.")
    return float(value)


def temperature(value: object, *, greedy: bool = False) -> float:
    """Check a temperature. With `greedy`, 0 is allowed too."""
    number = real_number("temperature", value)
    if not (_TEMPERATURES[0] <= number <= _TEMPERATURES[1] or (greedy and number == 0)):
        allowed = "0 or positive" if greedy else "positive"
        raise InputError(f"temperature must be {allowed} (1e-20 to 1e20), and it is {number}.")
    return number


def sampling_temperature(value: float) -> float:
    return temperature(value, greedy=True)


def one_of(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name} must be one of {', '.join(options)}, and it is {value!r}.")


def items(values: Iterable[Any], what: str = "items") -> Iterator[Any]:
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise InputTypeError(f"Give a list or an iterator of {what}, not {type(values).__name__}.")
    return iter(values)


def unique_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object. Python's own reader would drop the first of two values in silence."""
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise InputError(f"It has the name `{name:.80}` twice in one object.")
        found[name] = value
    return found


def fits(what: str, tokens: int, context: int | None, field: str = "paths") -> None:
    if context is not None and tokens > context:
        raise TooLongError(
            f"{what} has {tokens:,} tokens and the model's context is {context:,}: shorten it or "
            "choose another model.",
            field,
        )


def installed(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(
                f"This needs {module}: install pyuqfast with its `{extra}` extra, as in "
                f'pip install ".[{extra}]".',
                name=module,
            )


def optional(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise InputTypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputTypeError(f"{name} must be a string, not {type(value).__name__}.")
    if len(value) > MAX_CHARACTERS:
        raise InputError(f"{name} has {len(value):,} characters; the limit is {MAX_CHARACTERS:,}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} has a broken character at position {error.start}.") from None
    return value
