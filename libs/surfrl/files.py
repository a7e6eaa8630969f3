"""Files that survive a kill, and folders that have one owner."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from surfrl.errors import InputError, RunError


def replace_file(path: Path, content: str | bytes) -> None:
    """Readers see the old content or the new, never a part, even after a power cut."""
    draft = path.with_name(f".{path.name}.draft")
    with disk_errors(path):
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@contextlib.contextmanager
def owning(folder: Path, role: str, setting: str = "run.dir") -> Iterator[None]:
    """Makes the folder that `setting` names, and keeps any other process of this role out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / f".{role}.lock").open("a")
    except OSError as error:
        raise InputError(f"{setting}: cannot write to {folder}: {error.strerror}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another surfrl is running in {folder}. Stop it, or choose another {setting}."
            ) from None
        yield


@contextlib.contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. "
            "If the disk is full, free some space and run the same command again."
        ) from None
