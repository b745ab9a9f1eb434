"""From a model's name to its GGUF files."""

import contextlib
import re
from collections.abc import Iterable
from glob import escape
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from pyuqfast.errors import first_sentence

_ON_THE_HUB = re.compile(
    r"(?P<host>(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>[\w.-]+/[\w.-]+)(?::(?P<type>[\w.-]+))?"
)
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)
# These files come with a model: its vision tower, models that draft for it, and statistics.
_COMPANION = re.compile(r"mmproj|(?:^|/)(?:mtp|eagle3|dflash)-|imatrix[^/-]*\.gguf$", re.IGNORECASE)
_OTHER_WEIGHTS = ".safetensors", ".bin"
_USUAL_TYPE = "Q4_K_M"  # as in llama.cpp and Ollama


def is_gguf(name: str) -> bool:
    """Whether the name alone says so. Ollama's files have no suffix."""
    path = Path(name)
    if path.is_dir():
        return _are_only_gguf(file.name for file in path.iterdir())
    named = _ON_THE_HUB.fullmatch(name)
    is_on_the_hub = bool(named and (named["host"] or named["type"]))
    return path.is_file() or is_on_the_hub or name.lower().endswith(".gguf")


def is_a_repository_of_gguf(name: str, hub: dict[str, Any]) -> bool:
    """Ask the Hub whether ``owner/repo`` has its weights in GGUF files alone."""
    if Path(name).exists() or not _ON_THE_HUB.fullmatch(name):
        return False
    try:
        return _are_only_gguf(_listed(name, hub))
    except (OSError, ValueError):
        return False


def files_of(name: str, hub: dict[str, Any]) -> list[Path]:
    """Return all the parts of the file that a path, a folder or ``owner/repo:TYPE`` names."""
    path = Path(name)
    named = _ON_THE_HUB.fullmatch(name)
    if path.is_dir():
        models = _models(file.name for file in path.iterdir())
        if len(models) > 1:
            raise ValueError(f"{name} holds {' and '.join(models)}: give the path of one.")
        path /= models[0]
    elif not path.is_file():
        if not named or name.lower().endswith(".gguf"):
            raise ValueError(f"There is no file {name}. For one on the Hub, write owner/repo:TYPE.")
        path = _from_the_hub(named["repo"], named["type"], hub)
    if not (part := _PART.search(path.name)):
        return [path]
    stem = path.name[: part.start()]
    count = int(part[2])
    parts = [
        path.with_name(f"{stem}-{n:05}-of-{count:05}{path.suffix}") for n in range(1, count + 1)
    ]
    missing = [part for part in parts if not part.is_file()]
    if missing:
        raise ValueError(f"{name} is split in {count} parts, and {missing[0]} is missing.")
    return parts


def _are_only_gguf(files: Iterable[str]) -> bool:
    names = list(files)
    return bool(_models(names)) and not any(name.endswith(_OTHER_WEIGHTS) for name in names)


def _models(files: Iterable[str], kind: str | None = None) -> list[str]:
    """Return the first part of each model among these files, or of each one of that type."""
    own = (name for name in files if name.lower().endswith(".gguf") and not _COMPANION.search(name))
    firsts = sorted({_PART.sub(r"-00001-of-\2.gguf", name) for name in own})
    if kind is None:
        return firsts
    ending = re.compile(rf"(?:^|[-._/]){re.escape(kind)}(?:-00001-of-\d+)?\.gguf$", re.IGNORECASE)
    return [name for name in firsts if ending.search(name)]


def start_on_the_hub(name: str, size: int) -> bytes | None:
    """Download the first bytes of the file that ``owner/repo:TYPE`` names, unless it is on disk."""
    named = _ON_THE_HUB.fullmatch(name)
    if not named or Path(name).exists() or name.lower().endswith(".gguf"):
        return None
    repo, kind = named["repo"], named["type"]
    if _on_the_disk(repo, kind, {}):
        return None
    try:
        url = huggingface_hub.hf_hub_url(repo, _choose(repo, kind, _listed(repo, {})))
        headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        reply = huggingface_hub.get_session().get(url, headers=headers, follow_redirects=True)
        hf_raise_for_status(reply)
    except OSError as error:
        raise ValueError(
            f"Could not find {repo} on the Hugging Face Hub: {first_sentence(error)}."
        ) from error
    return reply.content


def _on_the_disk(repo: str, kind: str | None, hub: dict[str, Any]) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        folder, cached = _cached(repo, hub)
        found = _models(cached, kind or _USUAL_TYPE)
        if len(found) == 1 and _is_whole(found[0], cached) and not _has_a_variant(found[0], kind):
            return folder / found[0]
    return None


def _from_the_hub(repo: str, kind: str | None, hub: dict[str, Any]) -> Path:
    """Choose the file before anything is downloaded. One that is on the disk needs no request."""
    if file := _on_the_disk(repo, kind, hub):
        return file
    try:
        chosen = _choose(repo, kind, _listed(repo, hub))
        every_part = _PART.sub(r"-?????-of-\2.gguf", escape(chosen))
        return _snapshot(repo, hub, allow_patterns=every_part) / chosen
    except OSError as error:
        raise ValueError(
            f"Could not find {repo} on the Hugging Face Hub: {first_sentence(error)}."
        ) from error


def _is_whole(first: str, files: list[str]) -> bool:
    part = _PART.search(first)
    if not part:
        return True
    own = [name for name in files if _PART.sub(r"-00001-of-\2.gguf", name) == first]
    return len(own) == int(part[2])


def _has_a_variant(file: str, kind: str | None) -> bool:
    """Unsloth's UD-Q6_K is another file than Q6_K, which the repository may have too."""
    return bool(_models([file], f"UD-{kind or _USUAL_TYPE}"))


def _choose(repo: str, kind: str | None, files: list[str]) -> str:
    found = _models(files, kind)
    if kind is None and len(found) > 1:
        found = _models(files, _USUAL_TYPE) or found
    if not found and kind is None:
        raise ValueError(f"{repo} has no GGUF file. For a checkpoint, give just owner/repo.")
    if not found:
        raise ValueError(
            f"{repo} has no GGUF file whose name ends in {kind}, a type such as Q4_K_M."
        )
    if len(found) > 1:
        raise ValueError(f"{repo} has {' and '.join(found)}: put more of one's name after a colon.")
    return found[0]


def _listed(repo: str, hub: dict[str, Any]) -> list[str]:
    """List the repository's files, or where the Hub may not be asked, those on the disk."""
    if hub.get("local_files_only") or huggingface_hub.constants.HF_HUB_OFFLINE:
        return _cached(repo, hub)[1]
    asked = {key: hub[key] for key in ("revision", "token") if key in hub}
    try:
        return _in_subfolder(huggingface_hub.list_repo_files(repo, **asked), hub)
    except Exception as error:  # Its HTTP client has errors of its own.
        raise OSError(first_sentence(error)) from error


def _cached(repo: str, hub: dict[str, Any]) -> tuple[Path, list[str]]:
    folder = _snapshot(repo, hub | {"local_files_only": True}, allow_patterns=[])
    files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    return folder, _in_subfolder(files, hub)


def _in_subfolder(files: list[str], hub: dict[str, Any]) -> list[str]:
    return [name for name in files if Path(name).is_relative_to(hub.get("subfolder", ""))]


def _snapshot(repo: str, hub: dict[str, Any], **patterns: Any) -> Path:
    options = {key: value for key, value in hub.items() if key not in ("proxies", "subfolder")}
    return Path(huggingface_hub.snapshot_download(repo, **patterns, **options))
