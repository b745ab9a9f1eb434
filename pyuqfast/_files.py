"""The one way in which a file is replaced."""

import os
import shutil
from pathlib import Path


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a file so that after a crash or on a full disk it is whole, or as it was."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device holds nothing to lose
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()  # so that a link stays one
    draft = target.with_name(f".{target.name}.pyuqfast-draft")
    try:
        with draft.open("wb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
