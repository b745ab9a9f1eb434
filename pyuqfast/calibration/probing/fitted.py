"""A probe's numbers, what it knows of its origin, and its file."""

import functools
import hashlib
import json
import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pyuqfast import _files
from pyuqfast.errors import InputError, checking
from pyuqfast.options import Prompts
from pyuqfast.records import migration, model_identity
from pyuqfast.settings import Settings

SCHEMA = 1
KIND = "pyuqfast probe"
# What shapes the hidden rows of a path, or says which of its tokens are the answer.
SETTINGS = (
    *model_identity.OF_THE_NETWORK,
    *Prompts.names(),
    "answer_type",
    "cue",
    "labels",
    "parts",
)
_REFUSAL = (
    "The probe was fitted with {stored} and cannot be used with {current}: use the same, or fit it "
    "again."
)


def question_digest(question: str) -> int:
    """Neither case, spacing nor the way an accent is stored makes a new question."""
    text = " ".join(unicodedata.normalize("NFC", question).casefold().split())
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


@dataclass(frozen=True, eq=False)
class Fitted:
    layers: list[int]
    weights: NDArray[np.float32]  # [layers x hidden size, spans]
    bias: float
    questions: NDArray[np.int64]  # their digests
    stored_settings: dict[str, Any]  # as in its file, since the checksum covers them
    report: dict[str, Any]

    def _facts(self) -> str:
        facts = {"layers": self.layers, "bias": self.bias, "report": self.report}
        facts["settings"] = self.stored_settings
        return json.dumps(facts, sort_keys=True, allow_nan=False)

    @functools.cached_property
    def digest(self) -> str:
        parts = (
            self._facts().encode(),
            str(self.weights.shape).encode(),
            self.weights.tobytes(),
            self.questions.tobytes(),
        )
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return migration.probe_settings(self.stored_settings)

    def has_seen(self, question: str) -> bool:
        return question_digest(question) in self.questions

    def check(self, current: Settings) -> None:
        """Raise InputError if the probe was fitted with other settings."""
        with checking("probe"):
            self._compared.check(current, _REFUSAL)

    @functools.cached_property
    def _compared(self) -> Settings:
        return Settings.of({name: x for name, x in self.settings.items() if name in SETTINGS})

    def save(self, path: str | os.PathLike[str]) -> None:
        from safetensors.numpy import save

        about = {"kind": KIND, "schema": str(SCHEMA), "facts": self._facts(), "digest": self.digest}
        arrays: dict[str, NDArray[Any]] = {"weights": self.weights, "questions": self.questions}
        _files.write_whole(path, save(arrays, about))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        from safetensors import SafetensorError, safe_open

        Path(path).open("rb").close()  # whose errors name the file
        try:
            with safe_open(path, "numpy") as file:
                if (about := file.metadata() or {}).get("kind") != KIND:
                    raise InputError(
                        f"{path} is not a probe: make one with `pyuqfast probe`.", "probe"
                    )
                if about["schema"] != str(SCHEMA):
                    found = (
                        f"{path} has schema {about['schema']:.20}, and this release reads {SCHEMA}"
                    )
                    raise InputError(f"{found}: upgrade pyuqfast.", "probe")
                arrays = {name: file.get_tensor(name) for name in ("weights", "questions")}
            facts = json.loads(about["facts"])
            fitted = cls(**arrays, stored_settings=facts.pop("settings"), **facts)
            if fitted.digest != about["digest"]:
                raise ValueError("its checksum differs")
        except InputError:
            raise
        except (KeyError, SafetensorError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is not a probe: {error}.") from None
        return fitted
