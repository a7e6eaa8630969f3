"""Sending one file, whole or as a difference."""

import asyncio
import uuid
from pathlib import Path

from blake3 import blake3

from surfrl.errors import DamagedError, NotFoundError, RunError, UnreachableError
from surfrl.store import deltas, layout, wire
from surfrl.store.connection import Connection, in_order, read_span
from surfrl.store.digests import digest_of, digest_of_file
from surfrl.store.layout import CHUNK_BYTES
from surfrl.v1 import checkpoints_pb2 as pb

_SAMPLES, _SAMPLE_BYTES = 32, 32 * 2**10
_WORTHWHILE = 0.5  # of the file's size; above it, a chain costs readers more than it saves


async def upload_file(
    connection: Connection, run: str, path: Path, base: tuple[int, Path] | None
) -> pb.File:
    name = layout.check_file_name(path.name)
    file = pb.File(name=name, size=path.stat().st_size, upload=uuid.uuid4().hex)
    try:
        if base and (earlier := await _hold_base(connection, run, file, path, *base)):
            async with connection.renewing(earlier, file.upload):
                await _send(connection, run, file, path, base[1])
        else:
            await _send(connection, run, file, path, None)
    except UnreachableError:
        raise
    except Exception:
        # On a full disk, half a file would keep it full.
        request = pb.DropUploadRequest(run=run, upload=file.upload)
        await connection.try_once(connection.stub.DropUpload, request)
        raise
    return file


async def _hold_base(
    connection: Connection, run: str, file: pb.File, path: Path, number: int, copy: Path
) -> pb.VersionId | None:
    """Finds the stored version that `copy` is from, if a difference from it is worth sending."""
    if not await asyncio.to_thread(_worthwhile, copy, path, file.size):
        return None
    digest = await asyncio.to_thread(digest_of_file, copy)
    for kind in layout.KINDS:
        version = pb.VersionId(run=run, kind=kind, number=number)
        try:
            held = await connection.hold(version, file.upload)
        except (NotFoundError, DamagedError):
            continue
        if held.good_base and (file.name, digest) in {
            (each.name, each.digest) for each in held.manifest.files
        }:
            file.base, file.base_digest = number, digest
            return version
        await connection.release(version, file.upload)
    return None


def _worthwhile(copy: Path, path: Path, size: int) -> bool:
    if not copy.is_file() or copy.stat().st_size != size:
        return False
    offsets = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES // 2 * 2))
    old, new = (
        b"".join(read_span(each, offset, _SAMPLE_BYTES) for offset in offsets)
        for each in (copy, path)
    )
    return len(deltas.encode(old, new)) < _WORTHWHILE * len(new)


async def _send(
    connection: Connection, run: str, file: pb.File, path: Path, copy: Path | None
) -> None:
    size, upload = file.size, file.upload

    def read(source: Path, index: int) -> bytes:
        offset = index * CHUNK_BYTES
        data = read_span(source, offset, CHUNK_BYTES)
        if len(data) != min(CHUNK_BYTES, size - offset):
            raise RunError(f"{source} changed while it was uploaded.")
        return data

    def prepare(index: int) -> tuple[bytes, str, bytes]:
        span = read(path, index)
        data = deltas.encode(read(copy, index), span) if copy else span
        chunk = pb.ChunkId(run=run, upload=upload, digest=digest_of(data))
        return span, chunk.digest, wire.join(pb.PutChunkRequest(id=chunk), data)

    async def send(index: int) -> tuple[bytes, str]:
        span, digest, request = await asyncio.to_thread(prepare, index)
        await connection.put_chunk(request)
        return span, digest

    hasher = blake3()
    async with in_order(send, layout.chunk_count(size)) as sent:
        async for span, digest in sent:
            await asyncio.to_thread(hasher.update, span)
            file.chunks.append(digest)
    file.digest = hasher.hexdigest()
