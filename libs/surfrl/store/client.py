"""Calls to the checkpoints service."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from surfrl.config.rpc import RpcConfig
from surfrl.errors import DamagedError
from surfrl.rpc.client import Peer
from surfrl.store.digests import digest_of, digest_of_file
from surfrl.v1 import checkpoints_pb2 as pb
from surfrl.v1.checkpoints_pb2_grpc import CheckpointsServiceStub


class Store:
    def __init__(self, address: str, rpc: RpcConfig) -> None:
        self.peer = Peer("checkpoints", address, rpc)
        self._stub = CheckpointsServiceStub(self.peer.channel)

    async def put_blob(self, run: str, data: bytes) -> str:
        request = pb.PutBlobRequest(run=run, digest=digest_of(data), data=data)
        await self.peer.call(self._stub.PutBlob, request)
        return request.digest

    async def get_blob(self, run: str, digest: str) -> bytes:
        reply = await self.peer.call(self._stub.GetBlob, pb.GetBlobRequest(run=run, digest=digest))
        if digest_of(data := reply.data) != digest:
            raise DamagedError(f"Blob {digest} is damaged.")
        return data

    async def versions(self, run: str, kind: pb.Kind.ValueType) -> list[int]:
        request = pb.ListVersionsRequest(run=run, kind=kind)
        return list((await self.peer.call(self._stub.ListVersions, request)).numbers)

    async def manifest(self, version: pb.VersionId) -> pb.Manifest:
        request = pb.GetVersionRequest(id=version)
        return (await self.peer.call(self._stub.GetVersion, request)).manifest

    async def upload(self, run: str, path: Path, base: tuple[int, Path] | None = None) -> pb.File:
        file = pb.File(name=path.name, size=path.stat().st_size, digest=digest_of_file(path))
        with path.open("rb") as source:
            while data := source.read(2**21):
                file.chunks.append(await self.put_blob(run, data))
        return file

    async def commit(
        self,
        version: pb.VersionId,
        files: Sequence[pb.File],
        metadata: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        manifest = pb.Manifest(format=1, id=version, files=files, metadata=dict(metadata))
        await self.peer.call(self._stub.CommitVersion, pb.CommitVersionRequest(manifest=manifest))

    async def fetch(
        self,
        version: pb.VersionId,
        folder: Path,
        *,
        have: Path | None = None,
        select: Callable[[str], bool] | None = None,
    ) -> pb.Manifest:
        manifest = await self.manifest(version)
        folder.mkdir(parents=True, exist_ok=True)
        for file in manifest.files:
            if select is None or select(file.name):
                partial = folder / f".{file.name}.partial"
                with partial.open("wb") as target:
                    for chunk in file.chunks:
                        target.write(await self.get_blob(version.run, chunk))
                partial.replace(folder / file.name)
        return manifest

    async def prune(
        self,
        run: str,
        versions: Sequence[pb.VersionId],
        blobs: Sequence[str] = (),
        grace_seconds: float = 3600,
    ) -> int:
        request = pb.PruneRunRequest(
            run=run, versions=versions, blobs=blobs, grace_seconds=grace_seconds
        )
        return (await self.peer.call(self._stub.PruneRun, request)).freed_bytes

    async def close(self) -> None:
        await self.peer.close()
