"""Our errors. Each also derives from the built-in error that callers catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """The caller's fault. `field` is ``"prompt"``, ``"paths"``, ``"gold"`` or a setting's name."""

    def __init__(self, message: str, field: str = "prompt") -> None:
        super().__init__(message)
        self.field = field


class InputTypeError(InputError, TypeError):
    """The input is of the wrong type."""


class TooLongError(InputError):
    """The input does not fit the model's context."""


class OtherRequestError(InputError):
    """The scorer's policy, probe or options are for another kind of request than this one."""


class ModelError(ValueError):
    """The model gave no usable numbers for this input."""


class ModelFileError(ValueError):
    """A model's file is damaged, or holds something that we cannot run."""


class UnsupportedModelError(ValueError):
    """A backend, or our decoder, would give this model wrong results."""


class CapacityError(MemoryError):
    """The input does not fit in memory."""


class SamplerError(ConnectionError):
    """The server that runs the model failed."""


class PromptFailedError(SamplerError, ValueError):
    """The server that runs the model works, but not on this input."""


def fails_every_record(error: Exception) -> bool:
    """Whether a batch must stop, since its server is away. Any other error fails one record."""
    return isinstance(error, SamplerError) and not isinstance(error, PromptFailedError)


def cause_of(error: Exception) -> str:
    """Describe why a record failed. An error that we did not foresee is named by its type."""
    if isinstance(error, (InputError, ModelError, CapacityError, SamplerError)):
        return str(error)
    return f"{type(error).__name__}: {error!s:.500}"


@contextmanager
def checking(field: str) -> Iterator[None]:
    """An InputError from inside is about this part of the input."""
    try:
        yield
    except InputError as error:
        error.field = field
        raise


def first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
