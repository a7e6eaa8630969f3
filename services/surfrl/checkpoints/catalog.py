"""The stored manifests, and the holds on them."""

import threading
from dataclasses import dataclass
from typing import NamedTuple, Self

from surfrl.checkpoints import manifests
from surfrl.checkpoints.objects import Objects
from surfrl.errors import DamagedError, NotFoundError
from surfrl.store import layout
from surfrl.v1 import checkpoints_pb2 as pb

_KIND_NAMED = {name: kind for kind, name in layout.KINDS.items()}


class Version(NamedTuple):
    """A VersionId that can be in a set."""

    run: str
    kind: pb.Kind.ValueType
    number: int

    @classmethod
    def of(cls, message: pb.VersionId) -> Self:
        layout.check_version(message)
        return cls(message.run, message.kind, message.number)

    @property
    def id(self) -> pb.VersionId:
        return pb.VersionId(run=self.run, kind=self.kind, number=self.number)

    @property
    def folder(self) -> str:
        return f"{self.run}/{layout.KINDS[self.kind]}"

    @property
    def key(self) -> str:
        return f"{self.folder}/{self.number}.manifest"

    def __str__(self) -> str:
        return layout.describe(self.id)


@dataclass(frozen=True)
class Needs:
    """What must stay for a version to be read."""

    uploads: frozenset[str] = frozenset()
    bases: frozenset[Version] = frozenset()


class Catalog:
    """Callers hold `lock` from a look at the catalog until they have acted on it."""

    def __init__(self, objects: Objects) -> None:
        self.lock = threading.RLock()
        self._objects = objects
        self._needs: dict[Version, Needs] = {}  # so that a prune reads each manifest only once

    def versions(self, run: str, kind: pb.Kind.ValueType) -> list[Version]:
        folder = Version.of(pb.VersionId(run=run, kind=kind)).folder
        names = (entry.name.partition(".") for entry in self._objects.entries(folder))
        return sorted(
            Version(run, kind, int(number))
            for number, _, suffix in names
            if number.isdecimal() and suffix == "manifest"
        )

    def read(self, version: Version) -> pb.Manifest:
        stored = self._objects.read(version.key)
        if stored is None:
            raise NotFoundError(f"The store has no {version}.")
        try:
            return manifests.parse(stored, version.id)
        except DamagedError:
            with self.lock:  # so that nothing more is built on it
                self._needs.pop(version, None)
            raise

    def write(self, manifest: pb.Manifest) -> None:
        version = Version.of(manifest.id)
        self._needs.pop(version, None)
        self._objects.write(version.key, manifests.dump(manifest), durable=True)
        self._objects.sync(version.folder)

    def remove(self, version: Version) -> None:
        self._needs.pop(version, None)
        self._objects.delete([version.key])
        self._objects.sync(version.folder)

    def needs(self, version: Version) -> Needs | None:
        """None if the manifest is missing or damaged."""
        if version not in self._needs:
            try:
                files = self.read(version).files
            except (NotFoundError, DamagedError):
                return None
            self._needs[version] = Needs(
                frozenset(file.upload for file in files),
                frozenset(version._replace(number=f.base) for f in files if f.HasField("base")),
            )
        return self._needs[version]

    def with_bases(self, versions: set[Version]) -> dict[Version, Needs | None]:
        """The versions and all that they build on."""
        found: dict[Version, Needs | None] = {}
        waiting = list(versions)
        while waiting:
            if (version := waiting.pop()) not in found:
                needs = found[version] = self.needs(version)
                waiting.extend(needs.bases if needs else ())
        return found

    def hold(self, version: Version, holder: str) -> None:
        """A hold is an empty object, so that it outlives a restart of the service."""
        self._objects.write(_hold_key(version, holder), b"", durable=False)

    def release(self, holds: list[tuple[Version, str]]) -> None:
        self._objects.delete([_hold_key(*hold) for hold in holds])

    def held(self, run: str, now: float) -> set[Version]:
        """The versions with a live hold. Lapsed holds are removed."""
        held, lapsed = set(), []
        for entry in self._objects.entries(f"{run}/holds"):
            kind, _, rest = entry.name.partition("-")
            number = rest.partition("-")[0]
            if entry.written < now - layout.HOLD_SECONDS:
                lapsed.append(entry.key)
            elif kind in _KIND_NAMED and number.isdecimal():
                held.add(Version(run, _KIND_NAMED[kind], int(number)))
        self._objects.delete(lapsed)
        return held


def _hold_key(version: Version, holder: str) -> str:
    kind = layout.KINDS[version.kind]
    return f"{version.run}/holds/{kind}-{version.number}-{layout.check_ticket(holder)}"
