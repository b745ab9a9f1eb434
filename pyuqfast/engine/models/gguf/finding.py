"""From a model's name to its GGUF files."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pyuqfast.errors import first_sentence

_ON_THE_HUB = re.compile(r"([\w.-]+/[\w.-]+):([\w.-]+)")
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    """Any other kind of model is a folder. Ollama's files have no suffix."""
    looks_so = name.lower().endswith(".gguf") or bool(_ON_THE_HUB.fullmatch(name))
    return Path(name).is_file() or (looks_so and not Path(name).is_dir())


def files_of(name: str, hub: dict[str, Any]) -> list[Path]:
    """All the parts of the file that `name` is a path to, or that ``owner/repo:TYPE`` names."""
    path = Path(name)
    if not path.is_file() and (named := _ON_THE_HUB.fullmatch(name)):
        path = _download(named[1], named[2], hub)
    elif not path.is_file():
        raise ValueError(f"There is no file {name}. For one on the Hub, write owner/repo:TYPE.")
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


def _download(repo: str, kind: str, hub: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download

    any_case = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in kind)
    endings = f"{any_case}.gguf", f"{any_case}-?????-of-?????.gguf"
    patterns = [f"*[-._/]{ending}" for ending in endings] + [*endings]
    options = {key: value for key, value in hub.items() if key not in ("proxies", "subfolder")}
    try:
        folder = Path(
            snapshot_download(repo, allow_patterns=patterns, ignore_patterns="*mmproj*", **options)
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Could not find {repo} on the Hugging Face Hub: {first_sentence(error)}."
        ) from error
    names = (
        x.relative_to(folder).as_posix()
        for x in (folder / hub.get("subfolder", "")).rglob("*.gguf")
    )
    fitting = [x for x in names if "mmproj" not in x and any(fnmatchcase(x, p) for p in patterns)]
    found = sorted({_PART.sub(r"-00001-of-\2.gguf", name) for name in fitting})
    if not found:
        raise ValueError(
            f"{repo} has no GGUF file whose name ends in {kind}, a type such as Q4_K_M."
        )
    if len(found) > 1:
        raise ValueError(
            f"{repo} has {' and '.join(found)}: put more of one's name after the colon."
        )
    return folder / found[0]
