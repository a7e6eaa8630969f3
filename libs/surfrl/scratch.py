"""Working folders that do not pile up, even when their owners are killed."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_YOUNG_SECONDS = 10  # a new folder's owner may not have locked it yet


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
