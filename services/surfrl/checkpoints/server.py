"""The RPCs of the store."""

import re
from pathlib import Path
from typing import Any

from surfrl.errors import ConflictError, DamagedError, InputError, NotFoundError
from surfrl.store.digests import digest_of
from surfrl.v1 import checkpoints_pb2 as pb


class Checkpoints:
    def __init__(self, root: Path) -> None:
        self._root = root

    async def PutBlob(self, request: pb.PutBlobRequest, _: Any) -> pb.PutBlobResponse:
        if digest_of(request.data) != request.digest:
            raise DamagedError("The blob does not match its digest.")
        _write(self._path(request.run, "blobs", request.digest), request.data)
        return pb.PutBlobResponse()

    async def GetBlob(self, request: pb.GetBlobRequest, _: Any) -> pb.GetBlobResponse:
        return pb.GetBlobResponse(data=_read(self._path(request.run, "blobs", request.digest)))

    async def CommitVersion(
        self, request: pb.CommitVersionRequest, _: Any
    ) -> pb.CommitVersionResponse:
        manifest = request.manifest
        path = self._version(manifest.id)
        if not path.exists():
            _write(path, manifest.SerializeToString())
        first = pb.Manifest.FromString(_read(path))
        if {f.name: f.digest for f in first.files} != {f.name: f.digest for f in manifest.files}:
            raise ConflictError(f"Version {manifest.id.number} already holds other content.")
        return pb.CommitVersionResponse()

    async def GetVersion(self, request: pb.GetVersionRequest, _: Any) -> pb.GetVersionResponse:
        manifest = pb.Manifest.FromString(_read(self._version(request.id)))
        return pb.GetVersionResponse(manifest=manifest)

    async def ListVersions(
        self, request: pb.ListVersionsRequest, _: Any
    ) -> pb.ListVersionsResponse:
        found = self._path(request.run, str(request.kind)).glob("*")
        return pb.ListVersionsResponse(numbers=sorted(int(p.name) for p in found if not p.suffix))

    async def PruneRun(self, request: pb.PruneRunRequest, _: Any) -> pb.PruneRunResponse:
        for version in request.versions:
            self._version(version).unlink(missing_ok=True)
        return pb.PruneRunResponse()

    def _version(self, version: pb.VersionId) -> Path:
        return self._path(version.run, str(version.kind), str(version.number))

    def _path(self, *names: str) -> Path:
        if not all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names):
            raise InputError("A name must match [A-Za-z0-9_-]{1,64}.")
        return self._root.joinpath(*names)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise NotFoundError(f"The store has no {path.name}.") from None


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".partial").write_bytes(data)
    path.with_suffix(".partial").replace(path)
