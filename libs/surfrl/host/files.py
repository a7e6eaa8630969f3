"""Files that survive a kill, folders that have one owner, and scratch that does not pile up."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from surfrl.errors import InputError, RunError

_LOCK_TRIES = 10  # `owned` holds the lock for a moment
_YOUNG_SECONDS = 10  # a new scratch folder's owner may not have locked it yet


def cache_folder() -> Path:
    """For what can be made again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "surfrl"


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
        for _ in range(_LOCK_TRIES):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        else:
            raise InputError(
                f"Another surfrl is running in {folder}. Stop it, or choose another {setting}."
            )
        yield


def owned(folder: Path, role: str) -> bool:
    """Whether a live process is `owning` the folder in this role."""
    try:
        with (folder / f".{role}.lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. "
            "If the disk is full, free some space and run the same command again."
        ) from None


@contextlib.contextmanager
def scratch_folder(owner: str) -> Iterator[Path]:
    """A private folder under TMPDIR. Folders that dead processes left there are removed."""
    prefix = f"surfrl-{owner}-scratch-"
    for old in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > _YOUNG_SECONDS:
                with _locked(old):
                    shutil.rmtree(old)
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as name:  # noqa: SIM117
        with _locked(Path(name)):
            yield Path(name)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.set_inheritable(descriptor, True)  # the lock outlasts an exec
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
