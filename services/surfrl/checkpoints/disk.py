"""Objects as files under a folder."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from surfrl.checkpoints.objects import Entry
from surfrl.errors import DamagedError, InputError, RunError
from surfrl.store.wire import Bytes

Result = TypeVar("Result")


class Disk:
    def __init__(self, root: Path) -> None:
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot use {root} as the store: {error.strerror}. Change checkpoints.url."
            ) from None
        self._root = root.resolve()

    def read(self, key: str) -> bytes | None:
        with self._reporting(key):
            try:
                return (self._root / key).read_bytes()
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno == errno.EIO:
                    raise DamagedError(f"The disk cannot read {self._root / key}.") from None
                raise

    def write(self, key: str, data: Bytes, *, durable: bool) -> None:
        path = self._root / key
        with self._reporting(key):
            if not durable and _refresh(path, data):
                return
            partial = self._root / f"{key.partition('/')[0]}/partial/{os.urandom(16).hex()}"
            try:
                with _in_folder(partial, lambda: partial.open("wb")) as output:
                    output.write(data)
                    if durable:
                        output.flush()
                        os.fsync(output.fileno())
                _in_folder(path, lambda: partial.replace(path))
            except OSError:
                partial.unlink(missing_ok=True)
                raise

    def sync(self, folder: str) -> None:
        with self._reporting(folder):
            for each in (Path(folder), *Path(folder).parents):
                with contextlib.suppress(FileNotFoundError):
                    descriptor = os.open(self._root / each, os.O_RDONLY)
                    try:
                        os.fsync(descriptor)
                    finally:
                        os.close(descriptor)

    def stat(self, key: str) -> Entry | None:
        with self._reporting(key):
            try:
                status = (self._root / key).stat()
            except FileNotFoundError:
                return None
        return Entry(key, status.st_size, status.st_mtime)

    def entries(self, folder: str) -> list[Entry]:
        found = (
            self.stat(f"{folder}/{each.name}") for each in self._scan(folder) if each.is_file()
        )
        return [entry for entry in found if entry]

    def folders(self, folder: str) -> list[str]:
        return [each.name for each in self._scan(folder) if each.is_dir()]

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._reporting(key):
                (self._root / key).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> int:
        size = sum(entry.size for entry in self.entries(folder))
        # What stays is an orphan for a later prune.
        shutil.rmtree(self._root / folder, ignore_errors=True)
        return size

    def tidy(self, run: str, before: float) -> None:
        self.delete([each.key for each in self.entries(f"{run}/partial") if each.written < before])

    def _scan(self, folder: str) -> list[os.DirEntry[str]]:
        with self._reporting(folder):
            try:
                return list(os.scandir(self._root / folder))
            except FileNotFoundError:
                return []

    @contextlib.contextmanager
    def _reporting(self, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(
                    f"The disk of the store at {self._root} is full. Free some space and run the "
                    "same command again; every committed version is whole."
                ) from None
            raise RunError(f"The store cannot use {self._root / key}: {error.strerror}.") from None


def _in_folder(path: Path, create: Callable[[], Result]) -> Result:
    """Makes the folder of `path` only when it turns out to be missing, which is rare."""
    try:
        return create()
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        return create()


def _refresh(path: Path, data: Bytes) -> bool:
    """Marks the file as just written if it holds `data`. Pages repeat, so screenshots do too."""
    try:
        if path.read_bytes() != data:
            return False
        os.utime(path)
    except OSError:
        return False
    return True
