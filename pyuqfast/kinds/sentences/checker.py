"""What the method needs of the NLI model that checks sentences, and the languages that it knows."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pyuqfast.errors import InputError
from pyuqfast.kinds.sentences import english

_LEAST_ENGLISH = 0.15  # the share of function words in English prose is about 0.4
_REACH = 4000  # characters by which a language is judged
_LEAST_WORDS = 6  # of a text in Latin letters that may be refused


class Checker(Protocol):
    name: str
    knows_only_english: bool

    def read(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float | None]]:
        """Give each premise and hypothesis log-probabilities of entailment and contradiction."""

    def fits(self, premise: str, hypothesis: str) -> bool:
        """Whether it can read this pair whole."""

    def embeddings(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return [texts, values]."""


@functools.cache
def _languages() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _other_language(text: str, least_probability: float) -> str | None:
    language, probability = _languages().classify(text[:_REACH])
    return language if language not in ("en", "la") and probability > least_probability else None


def may_not_understand(checker: Checker, text: str) -> bool:
    """Whether a sentence seems to be in a language that the checker does not know."""
    is_english = any(len(word) > 2 for word in english.FUNCTION_WORDS & {*english.words(text)})
    return checker.knows_only_english and bool(_other_language(text, 0.9 if is_english else 0.5))


def check_language(checker: Checker, what: str, text: str) -> None:
    """Names, lists and code are no language, so a text must also lack English's small words."""
    every = [word for word in english.words(text[:_REACH]) if word.isalpha()]
    letters = "".join(every)
    is_latin = 2 * sum(ord(letter) > 0x2FF for letter in letters) <= len(letters)
    if not checker.knows_only_english or (is_latin and len(every) < _LEAST_WORDS):
        return
    small_words = sum(word in english.FUNCTION_WORDS and len(word) > 1 for word in every)
    if small_words < _LEAST_ENGLISH * len(every) and (language := _other_language(text, 0.999)):
        raise InputError(
            f"The {what} seems to be in the language {language!r}, and the checker "
            f"{checker.name} knows only English. Give a multilingual `checker`, or none.",
            what,
        )
