"""Bytes by digest: blobs, and the chunks of uploads."""

import threading
import time
from collections import Counter
from pathlib import Path

from cachetools import FIFOCache

from surfrl.checkpoints.disk import Disk
from surfrl.checkpoints.objects import Objects
from surfrl.errors import DamagedError, InputError, NotFoundError
from surfrl.store import layout
from surfrl.store.digests import digest_of
from surfrl.store.wire import Bytes
from surfrl.v1 import checkpoints_pb2 as pb

_LOCKS = 4096
_QUICK_SECONDS, _QUICK_PUTS = 0.0005, 8
_MAX_DAMAGED = _MAX_REMOVED = 100_000


def open_objects(url: str) -> Objects:
    if not url.startswith("s3://"):
        return Disk(Path(url).expanduser())
    from surfrl.checkpoints.bucket import Bucket  # obstore is large, and most runs never need it

    return Bucket(url)


class Blobs:
    """Nothing ever lists them, so a run may have millions."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        # A put must not fall between a removal's look at the blob's age and the removal.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        self._slow_puts = _QUICK_PUTS

    @property
    def quick(self) -> bool:
        """Whether a recent put hardly waited: true of a local disk, not of a bucket or NFS."""
        return self._slow_puts < _QUICK_PUTS

    def put(self, run: str, digest: str, data: bytes) -> None:
        key = _blob_key(run, digest)
        _check_arrival(digest, data)
        start = time.monotonic()
        with self._locks[hash(key) % _LOCKS]:
            self._objects.write(key, data, durable=False)
        self._slow_puts = 0 if time.monotonic() - start < _QUICK_SECONDS else self._slow_puts + 1

    def get(self, run: str, digest: str) -> bytes:
        data = self._objects.read(_blob_key(run, digest))
        if data is None:
            raise NotFoundError(f"Run {run} has no blob {digest}.")
        if digest_of(data) != digest:
            raise DamagedError(f"Blob {digest} of run {run} does not match its digest.")
        return data

    def remove(self, run: str, digest: str, before: float) -> int:
        """Removes a blob that was last put before that time, and gives the bytes freed."""
        key = _blob_key(run, digest)
        with self._locks[hash(key) % _LOCKS]:
            entry = self._objects.stat(key)
            if entry is None or entry.written > before:
                return 0
            self._objects.delete([key])
        return entry.size


class Chunks:
    """Each upload has its own folder, so that no two versions share the fate of one chunk."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._damaged: set[str] = set()  # uploads in which a reader met damage
        # Kept after their removal, since a chunk that was on its way would bring the folder back.
        self._condemned: FIFOCache[str, None] = FIFOCache(_MAX_REMOVED)
        self._writing: Counter[str] = Counter()  # chunks, by upload
        self._change = threading.Condition()

    def put(self, chunk: pb.ChunkId, data: Bytes) -> None:
        key = _chunk_key(chunk)
        _check_arrival(chunk.digest, data)
        with self._change:
            if chunk.upload in self._condemned:
                raise NotFoundError(f"Upload {chunk.upload} was removed. Start a new one.")
            self._writing[chunk.upload] += 1
        try:
            self._objects.write(key, data, durable=True)
        finally:
            with self._change:
                self._writing -= Counter([chunk.upload])
                self._change.notify_all()

    def get(self, chunk: pb.ChunkId, unchecked: bool = False) -> bytes:
        key = _chunk_key(chunk)
        try:
            data = self._objects.read(key)
            if data is None:
                raise DamagedError(f"The chunk {key} is missing.")
            if not unchecked and digest_of(data) != chunk.digest:
                raise DamagedError(f"The chunk {key} does not match its digest.")
        except DamagedError:
            if len(self._damaged) < _MAX_DAMAGED:
                self._damaged.add(chunk.upload)
            raise
        return data

    def known_damaged(self, upload: str) -> bool:
        return upload in self._damaged

    def verify(self, run: str, file: pb.File) -> None:
        for digest in set(file.chunks):
            self.get(pb.ChunkId(run=run, upload=file.upload, digest=digest))

    def seal(self, run: str, file: pb.File) -> None:
        """Makes sure that every chunk of the file is there, and stays after a power cut."""
        folder = upload_folder(run, file.upload)
        missing = set(file.chunks) - {entry.name for entry in self._objects.entries(folder)}
        if missing or file.upload in self._condemned:
            raise NotFoundError(f"Not every chunk of {file.name} is stored. Upload it again.")
        self._objects.sync(folder)

    def condemn(self, uploads: set[str]) -> None:
        """Bars uploads from any commit or chunk, so that their slow removal needs no lock."""
        with self._change:
            self._condemned.update(dict.fromkeys(uploads))

    def remove(self, run: str, uploads: set[str]) -> int:
        """Of condemned uploads. Gives the bytes freed."""
        with self._change:
            self._change.wait_for(lambda: uploads.isdisjoint(self._writing))
        self._damaged -= uploads
        return sum(self._objects.delete_folder(f"{run}/uploads/{each}") for each in uploads)


def upload_folder(run: str, upload: str) -> str:
    return f"{layout.check_run(run)}/uploads/{layout.check_ticket(upload)}"


def _chunk_key(chunk: pb.ChunkId) -> str:
    return f"{upload_folder(chunk.run, chunk.upload)}/{layout.check_digest(chunk.digest)}"


def _blob_key(run: str, digest: str) -> str:
    return f"{layout.check_run(run)}/blobs/{layout.check_digest(digest)[:2]}/{digest}"


def _check_arrival(digest: str, data: Bytes) -> None:
    if len(data) > layout.MAX_BLOB_BYTES:
        raise InputError(f"A blob or chunk has at most {layout.MAX_BLOB_BYTES} bytes.")
    if digest_of(data) != digest:
        raise DamagedError(f"The data that arrived does not match the digest {digest}.")
