"""The file beside a run's output that says what the run is, so that only that run resumes it."""

import errno
import fcntl
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyuqfast import _files
from pyuqfast.records import migration, model_identity
from pyuqfast.records.source import Source

SCHEMA = 1
_KIND = "pyuqfast run"


def lock(descriptor: int, output: Path) -> None:
    """Held until the descriptor closes, so a killed run leaves no lock behind."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError(errno.EBUSY, "Another run is writing to it", str(output)) from None


def write_whole(path: Path, data: bytes) -> None:
    """Write one of a run's own files whole, and name it in any error."""
    try:
        _files.write_whole(path, data)
    except OSError as error:
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: OSError) -> OSError:
    advice = f"{error.strerror}. Once that is put right, the same command resumes the run"
    return OSError(error.errno, advice, str(path))


class Sidecar:
    """`begun` is whether the output holds anything. If it does not, an old sidecar is ignored."""

    def __init__(self, path: Path, output: Path, *, begun: bool) -> None:
        self._path = path
        self._output = output
        self._begun = begun
        self._fields: dict[str, Any] = {
            "kind": _KIND,
            "schema": SCHEMA,
            "version": migration.VERSION,
        }
        self._saved: dict[str, Any] = {}
        try:
            stored = json.loads(path.read_bytes())
        except FileNotFoundError:
            if begun:
                raise ValueError(
                    f"{output} already exists, and without {path.name} it is no run to resume: "
                    "choose another --output."
                ) from None
            return
        except (RecursionError, ValueError):
            stored = None
        if not isinstance(stored, dict) or stored.get("kind") != _KIND:
            raise ValueError(f"{path} already exists and is not a run's: choose another --output.")
        if begun and stored.get("schema") != SCHEMA:
            raise ValueError(f"{path} is from a later release: upgrade pyuqfast to resume it.")
        if begun:
            self._fields = migration.sidecar(stored)
            self._saved = dict(self._fields)

    @property
    def settings(self) -> dict[str, Any]:
        return self._fields

    @property
    def lasting(self) -> dict[str, Any]:
        """What shapes a result, and stays the same while the run lasts."""
        return {name: x for name, x in self._fields.items() if name not in ("streamed", "date")}

    def get(self, name: str) -> Any:
        return self._fields.get(name)

    def set(self, name: str, value: Any) -> None:
        self._fields[name] = value

    def agree(self, options: dict[str, Any]) -> None:
        """Record the options, or refuse them if the run began with others."""
        for name, value in json.loads(json.dumps(options)).items():
            if not self._begun:
                self._fields.setdefault(name, value)
            earlier = self._fields.get(name)
            if earlier != value:
                raise self.refusal(f"{name} {earlier!r:.80}, and it is now {value!r:.80}")

    def agree_on_model(self, settings: Mapping[str, Any]) -> None:
        """Record the model of these settings, or refuse it if the run began with another."""
        identity = model_identity.among(settings)
        if not self._begun:
            self._fields = model_identity.as_it_is_today(identity) | self._fields
        if found := model_identity.difference(self._fields, identity):
            raise self.refusal(f"{found.stored}, and it now has {found.current}")

    def agree_on_input(self, source: Source) -> None:
        if not source.matches(self._fields.get("input", source.state())):
            raise self.refusal("other input")
        self._fields["input"] = source.state()

    def refusal(self, began_with: str) -> ValueError:
        return ValueError(
            f"Cannot resume {self._output}, which began with {began_with}: use the same, or "
            "choose another --output."
        )

    def save(self) -> None:
        if self._fields != self._saved:
            write_whole(self._path, json.dumps(self._fields, indent=2).encode() + b"\n")
            self._saved = dict(self._fields)

    def update_in_place(self) -> None:
        """Update a stream's sidecar in one write with no sync, which a killed process completes."""
        try:
            with self._path.open("r+b", buffering=0) as file:
                file.write(json.dumps(self._fields).encode().ljust(os.fstat(file.fileno()).st_size))
        except OSError as error:
            raise cannot_write(self._path, error) from None
