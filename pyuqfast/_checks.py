"""Checks of arguments, so that every entry point words a fault the same way."""

from collections.abc import Collection, Iterable, Iterator
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

from pyuqfast.errors import InputError

# Beyond these, scaling a float32 logit by the temperature overflows.
_TEMPERATURES = (1e-20, 1e20)

# Refused before it is tokenised, which would take seconds. About a million tokens.
MAX_CHARACTERS = 4_000_000


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least:,}, and it is {int(value):,}.")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, and it is {int(value):,}.")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}.")
    return value


def real_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    return float(value)


def temperature(value: object, *, greedy: bool = False) -> float:
    """With `greedy`, 0 is allowed too."""
    number = real_number("temperature", value)
    if not (_TEMPERATURES[0] <= number <= _TEMPERATURES[1] or (greedy and number == 0)):
        allowed = "0 or positive" if greedy else "positive"
        raise ValueError(f"temperature must be {allowed} (1e-20 to 1e20), and it is {number}.")
    return number


def one_of(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}, and it is {value!r}.")


def items(values: Iterable[Any]) -> Iterator[Any]:
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise TypeError(f"Give a list or an iterator of items, not {type(values).__name__}.")
    return iter(values)


def fits(what: str, tokens: int, context: int | None, field: str = "paths") -> None:
    if context is not None and tokens > context:
        raise InputError(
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
        raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")


def tokenizer(value: object) -> None:
    if not hasattr(value, "apply_chat_template"):
        raise TypeError(f"tokenizer must be a transformers tokenizer, not {type(value).__name__}.")


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}.")
    if len(value) > MAX_CHARACTERS:
        raise ValueError(f"{name} has {len(value):,} characters; the limit is {MAX_CHARACTERS:,}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has a broken character at position {error.start}.") from None
    return value
