"""What the store needs of a disk or a bucket. Keys are paths with `/`, made of checked names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from surfrl.store.wire import Bytes


@dataclass(frozen=True)
class Entry:
    key: str
    size: int  # bytes
    written: float  # seconds since the epoch

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]


class Objects(Protocol):
    """Every method blocks, and may be called from any thread."""

    def read(self, key: str) -> bytes | None:
        """The content, or None if there is none."""

    def write(self, key: str, data: Bytes, *, durable: bool) -> None:
        """Replaces the content at once. With `durable`, it survives a power cut after `sync`."""

    def sync(self, folder: str) -> None:
        """Makes the names in a folder, and the way to it, survive a power cut."""

    def stat(self, key: str) -> Entry | None: ...

    def entries(self, folder: str) -> list[Entry]:
        """The objects directly in a folder."""

    def folders(self, folder: str) -> list[str]:
        """The names of the folders directly in a folder."""

    def delete(self, keys: Sequence[str]) -> None:
        """Absent keys are no error."""

    def delete_folder(self, folder: str) -> int:
        """Removes a folder with its objects, and gives their size."""

    def tidy(self, run: str, before: float) -> None:
        """Removes what writes that were killed before that time left behind."""
