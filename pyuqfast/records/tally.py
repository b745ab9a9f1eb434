"""Counts and digests records, so that a run resumes only on the input that it began with."""

import hashlib
import json
from typing import Any, Self

import xxhash

from pyuqfast.records.completions import Completion


class Tally:
    """The digests do not depend on the form that the records were saved in."""

    def __init__(self) -> None:
        self.records, self._texts, self._logs = 0, hashlib.sha256(), xxhash.xxh3_64()

    def add(self, record: Any) -> None:
        self.records += 1
        paths, logs, calls = record.paths, [record.model], []
        if isinstance(paths, list):  # log-probabilities are most of a log, and get the faster hash
            logs += [path.logprobs for path in paths if isinstance(path, Completion)]
            calls = [path.calls for path in paths if isinstance(path, Completion) and path.calls]
            paths = [(*p[:2], bool(p.logprobs)) if isinstance(p, Completion) else p for p in paths]
        parts = record.id, record.prompt, paths, record.gold, record.fault
        context = (
            "\n\n".join(record.context) or None
            if isinstance(record.context, list)
            else record.context
        )
        optional = context, record.system, record.correct, record.kept
        # Stored sidecars hold this digest, so unused optional fields must leave it as it is.
        used = optional if any(part is not None for part in optional) else ()
        typed = record.reply, record.unsupported, record.schema, record.tools, calls or None
        later = (*typed, record.sentences) if any(part is not None for part in typed) else ()
        asked = (record.questions,) if record.questions else ()
        self._texts.update(json.dumps(parts + used + later + asked).encode())
        self._logs.update(json.dumps(logs, default=str).encode())

    def copy(self) -> Self:
        other = type(self)()
        vars(other).update(records=self.records, _texts=self._texts.copy(), _logs=self._logs.copy())
        return other

    def state(self) -> dict[str, Any]:
        digests = {"sha256": self._texts.hexdigest(), "logs": self._logs.hexdigest()}
        return {"records": self.records} | digests

    def matches(self, stored: Any) -> bool:
        """A state that an earlier release stored has no digest of the logs."""
        return isinstance(stored, dict) and stored.items() <= self.state().items()
