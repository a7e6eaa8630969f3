"""Committing versions, repairing them, and lending them to readers."""

import structlog

from surfrl.checkpoints import manifests
from surfrl.checkpoints.catalog import Catalog, Version
from surfrl.checkpoints.contents import Chunks
from surfrl.errors import ConflictError, DamagedError, InputError, NotFoundError, RunError
from surfrl.store import layout
from surfrl.v1 import checkpoints_pb2 as pb

log = structlog.get_logger()


class Versions:
    def __init__(self, catalog: Catalog, chunks: Chunks) -> None:
        self._catalog, self._chunks = catalog, chunks

    def commit(self, manifest: pb.Manifest) -> None:
        manifests.check(manifest)
        version = Version.of(manifest.id)
        first = self._first(manifest)
        if first is None:
            self._publish(manifest, None)
        elif damage := self._damage(first):
            if remaining := self._damage(manifest):
                raise DamagedError(f"Upload {version} again to repair it. {remaining}")
            log.warning("repairing", version=str(version), damage=damage)
            repaired = pb.Manifest(
                format=manifest.format, id=first.id, files=manifest.files, metadata=first.metadata
            )
            self._publish(repaired, first)
        self._catalog.release(
            [
                (version._replace(number=file.base), file.upload)
                for file in manifest.files
                if file.HasField("base")
            ]
        )

    def hold(self, version: Version, holder: str) -> tuple[pb.Manifest, bool]:
        """The manifest, and whether differences may build on the version."""
        with self._catalog.lock:
            manifest = self._catalog.read(version)
            try:
                self._catalog.hold(version, holder)
            except RunError as error:  # a full or read-only store must stay readable
                log.warning("reading without a hold", version=str(version), cause=str(error))
            chain = self._catalog.with_bases({version}).values()
        sound = all(
            needs and not any(map(self._chunks.known_damaged, needs.uploads)) for needs in chain
        )
        return manifest, sound and len(chain) < layout.MAX_CHAIN

    def _first(self, manifest: pb.Manifest) -> pb.Manifest | None:
        """The readable manifest that already has this number, which must be of the same content."""
        version = Version.of(manifest.id)
        try:
            first = self._catalog.read(version)
        except (NotFoundError, DamagedError):
            return None
        if manifests.content(first) != manifests.content(manifest):
            raise ConflictError(f"The store already has {version}, with other content.")
        return first

    def _publish(self, manifest: pb.Manifest, replacing: pb.Manifest | None) -> None:
        with self._catalog.lock:
            if self._first(manifest) not in (None, replacing):
                return  # a repeat of this call was quicker
            self._check_bases(manifest)
            for file in manifest.files:
                self._chunks.seal(manifest.id.run, file)
            self._catalog.write(manifest)

    def _check_bases(self, manifest: pb.Manifest) -> None:
        differences = [file for file in manifest.files if file.HasField("base")]
        for number in {file.base for file in differences}:
            base = Version.of(manifest.id)._replace(number=number)
            stored = {(f.name, f.size, f.digest) for f in self._catalog.read(base).files}
            for file in differences:
                if file.base == number and (file.name, file.size, file.base_digest) not in stored:
                    raise InputError(f"{file.name} is no difference from a file of {base}.")
            if len(self._catalog.with_bases({base})) >= layout.MAX_CHAIN:
                raise InputError(f"A chain of differences has at most {layout.MAX_CHAIN} versions.")

    def _damage(self, manifest: pb.Manifest) -> str | None:
        """Reads all that a fetch would, and tells what is wrong."""
        version = Version.of(manifest.id)
        earlier: dict[int, dict[str, pb.File]] = {}
        try:
            for file in manifest.files:
                self._chunks.verify(version.run, file)
                while file.HasField("base"):
                    if file.base not in earlier:
                        files = self._catalog.read(version._replace(number=file.base)).files
                        earlier[file.base] = {each.name: each for each in files}
                    base = earlier[file.base].get(file.name)
                    if base is None or base.digest != file.base_digest:
                        return f"The base of {file.name} is not in version {file.base}."
                    self._chunks.verify(version.run, file := base)
        except (NotFoundError, DamagedError) as error:
            return str(error)
        return None
