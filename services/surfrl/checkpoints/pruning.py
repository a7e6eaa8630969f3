"""Removing what no version, reader or writer needs."""

from collections.abc import Iterable, Sequence

from surfrl.checkpoints.catalog import Catalog, Version
from surfrl.checkpoints.contents import Chunks
from surfrl.checkpoints.objects import Entry, Objects
from surfrl.errors import InputError
from surfrl.store import layout

ORPHAN_SECONDS = 3600  # without a new chunk, after which an upload counts as abandoned


class Pruner:
    """Its cost follows the versions and files of a run, not the chunks or the blobs."""

    def __init__(self, objects: Objects, catalog: Catalog, chunks: Chunks) -> None:
        self._objects, self._catalog, self._chunks = objects, catalog, chunks

    def prune(self, run: str, unwanted: set[Version], now: float) -> int:
        """Removes the versions that nothing needs, and abandoned uploads. Gives the bytes freed."""
        if any(version.run != run for version in unwanted):
            raise InputError(f"Every version to prune must be of run {run}.")
        with self._catalog.lock:
            stored = self._stored(run)
            held = self._catalog.held(run, now)
            kept = set(self._catalog.with_bases(stored - unwanted | held))
            going = stored - kept
            used = self._uploads(kept)
            freed = self._uploads(going) - used
            # Manifests go first, newest first: a kill at any point leaves only whole versions.
            for version in sorted(going, reverse=True):
                self._catalog.remove(version)
            freed |= self._abandoned(run, used | freed, now)
            self._chunks.condemn(freed)
        size = self._chunks.remove(run, freed)
        self._objects.tidy(run, now - ORPHAN_SECONDS)
        return size

    def drop(self, run: str, upload: str) -> None:
        with self._catalog.lock:
            unused = {layout.check_ticket(upload)} - self._uploads(self._stored(run))
            self._chunks.condemn(unused)
        self._chunks.remove(run, unused)

    def _stored(self, run: str) -> set[Version]:
        return {version for kind in layout.KINDS for version in self._catalog.versions(run, kind)}

    def _uploads(self, versions: Iterable[Version]) -> set[str]:
        return {u for needs in map(self._catalog.needs, versions) if needs for u in needs.uploads}

    def _abandoned(self, run: str, known: set[str], now: float) -> set[str]:
        abandoned = set()
        for upload in set(self._objects.folders(f"{run}/uploads")) - known:
            folder = f"{run}/uploads/{upload}"
            chunks = self._objects.entries(folder)
            # An empty folder may be about to get its first chunk, so its own age counts.
            entries: Sequence[Entry | None] = chunks or [self._objects.stat(folder)]
            if all(entry and entry.written < now - ORPHAN_SECONDS for entry in entries):
                abandoned.add(upload)
        return abandoned
