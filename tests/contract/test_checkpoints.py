"""One suite for both back ends: a folder, and a bucket of a real S3 service."""

import asyncio
import contextlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from surfrl.checkpoints import server
from surfrl.checkpoints.__main__ import open_objects
from surfrl.checkpoints.pruning import ORPHAN_SECONDS
from surfrl.config.rpc import RpcConfig
from surfrl.errors import (
    BusyError,
    ConflictError,
    DamagedError,
    InputError,
    NotFoundError,
    RunError,
    UnreachableError,
)
from surfrl.host.ports import free_port
from surfrl.rpc.server import serving
from surfrl.store import layout
from surfrl.store.client import Store
from surfrl.store.digests import digest_of
from surfrl.v1 import checkpoints_pb2 as pb
from surfrl.v1.checkpoints_pb2_grpc import CheckpointsServiceStub
from tests import seaweed
from tests.processes import service, surfrl

RUN, NAME, SIZE = "run", "model.safetensors", layout.CHUNK_BYTES + 100_001
DAMAGE = {
    "flipped": lambda data: data[:70] + bytes([data[70] ^ 1]) + data[71:],
    "cut": lambda data: data[: len(data) // 2],
    "missing": None,
}


def version(number, kind=pb.KIND_WEIGHTS):
    return pb.VersionId(run=RUN, kind=kind, number=number)


def weights(number, size=SIZE):
    """Each number differs from the one before in about a word in a hundred."""
    data = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8).copy()
    data[::200] += np.uint8(number)
    return data.tobytes()


class Site:
    """A served store, with a way behind its back and a clock that can be put forward."""

    def __init__(self, objects, folder):
        self.objects, self.folder, self.ahead = objects, folder, 0

    def write(self, label, data, name=NAME):
        path = self.folder / str(label) / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        return path

    async def upload(self, number, base=None, size=SIZE):
        path = self.write(number, weights(number, size))
        earlier = None if base is None else (base, self.folder / str(base) / NAME)
        return await self.store.upload(RUN, path, earlier)

    async def publish(self, number, base=None, size=SIZE):
        file = await self.upload(number, base, size)
        await self.store.commit(version(number), [file], {"by": "first"})
        return file

    async def read(self, number, **options):
        await self.store.fetch(version(number), self.folder / "out", **options)
        return (self.folder / "out" / NAME).read_bytes()

    def damage(self, key, how):
        if DAMAGE[how]:
            self.objects.write(key, DAMAGE[how](self.objects.read(key)), durable=False)
        else:
            self.objects.delete([key])

    def damage_chunk(self, file, how):
        self.damage(f"{RUN}/uploads/{file.upload}/{file.chunks[0]}", how)

    def stored_bytes(self, file):
        return sum(entry.size for entry in self.objects.entries(f"{RUN}/uploads/{file.upload}"))

    async def numbers(self):
        return await self.store.versions(RUN, pb.KIND_WEIGHTS)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with seaweed.seaweed(tmp_path_factory.mktemp("seaweed")) as variables:
        yield variables


@pytest.fixture(autouse=True)
def _no_real_credentials(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)


@pytest.fixture(params=["disk", "s3"])
async def site(request, tmp_path, monkeypatch):
    url = str(tmp_path / "store")
    if request.param == "s3":
        url = f"s3://{seaweed.BUCKET}/{tmp_path.name}/store"
        for name, value in request.getfixturevalue("s3").items():
            monkeypatch.setenv(name, value)
    site = Site(open_objects(url), tmp_path)
    with ThreadPoolExecutor(16) as threads:
        servicer = server.Checkpoints(site.objects, threads, lambda: time.time() + site.ahead)
        async with serving(server.as_service(servicer), RpcConfig(), 0) as port:
            site.store = Store(f"127.0.0.1:{port}", RpcConfig(patience_seconds=1))
            site.stub = CheckpointsServiceStub(site.store.peer.channel)
            yield site
            await site.store.close()


on_disk = pytest.mark.parametrize("site", ["disk"], indirect=True)


async def test_a_blob_comes_back_only_in_its_own_run(site):
    for data in (b"", b"pixels"):
        digest = await site.store.put_blob(RUN, data)
        assert await site.store.get_blob(RUN, digest) == data
        with pytest.raises(NotFoundError):
            await site.store.get_blob("other", digest)


@pytest.mark.parametrize("how", ["flipped", "cut"])
async def test_a_damaged_blob_is_named_and_healed_by_a_put(site, how):
    digest = await site.store.put_blob(RUN, bytes(100))
    site.damage(f"{RUN}/blobs/{digest[:2]}/{digest}", how)
    with pytest.raises(DamagedError, match=digest):
        await site.store.get_blob(RUN, digest)
    await site.store.put_blob(RUN, bytes(100))
    assert await site.store.get_blob(RUN, digest) == bytes(100)


async def test_a_version_appears_at_its_commit_with_files_of_any_size(site):
    sizes = [0, 1, layout.CHUNK_BYTES, SIZE]
    paths = [site.write("in", weights(0, size), f"file-{size}") for size in sizes]
    files = await asyncio.gather(*(site.store.upload(RUN, path) for path in paths))
    assert await site.numbers() == []
    for number in (10, 9):
        await site.store.commit(version(number), files, {"probe": "é"})
    assert await site.numbers() == [9, 10]
    assert await site.store.versions(RUN, pb.KIND_STATE) == []
    manifest = await site.store.fetch(version(9), site.folder / "out")
    assert manifest.metadata == {"probe": "é"}
    for path, file in zip(paths, manifest.files, strict=True):
        assert (site.folder / "out" / path.name).read_bytes() == path.read_bytes()
        assert file.digest == digest_of(path.read_bytes())
    await site.store.fetch(version(9), site.folder / "some", select=lambda name: name == "file-1")
    assert [path.name for path in (site.folder / "some").iterdir()] == ["file-1"]
    with pytest.raises(NotFoundError, match="weights version 11"):
        await site.read(11)


async def test_a_number_never_names_two_contents(site):
    files = [await site.upload(number, size=999) for number in range(4)]
    commits = (site.store.commit(version(0), [file], {"by": file.upload}) for file in files)
    results = await asyncio.gather(*commits, return_exceptions=True)
    assert sum(isinstance(result, ConflictError) for result in results) == 3
    first, winner = await site.store.manifest(version(0)), results.index(None)
    await site.store.commit(version(0), [await site.upload(winner, size=999)], {"by": "second"})
    assert await site.store.manifest(version(0)) == first
    assert await site.read(0) == weights(winner, 999)


async def test_a_version_with_a_chunk_missing_is_not_committed(site):
    file = await site.upload(0)
    site.damage_chunk(file, "missing")
    with pytest.raises(NotFoundError, match=NAME):
        await site.store.commit(version(0), [file])
    assert await site.numbers() == []


async def test_differences_are_small_and_exact_from_any_starting_point(site):
    files = [await site.publish(number, number - 1 if number else None) for number in range(4)]
    assert all(site.stored_bytes(file) < SIZE / 20 for file in files[1:])
    stranger = site.write("stranger", bytes(SIZE)).parent
    for have in (None, stranger, site.folder / "absent", site.folder / "out"):
        assert await site.read(3, have=have) == weights(3)
    assert await site.read(1, have=site.folder / "out") == weights(1)
    site.damage_chunk(files[0], "missing")  # so only the copy at hand can be the base
    assert await site.read(3, have=site.folder / "out") == weights(3)
    await site.read(2, have=site.folder / "2")
    assert (site.folder / "out" / NAME).samefile(site.folder / "2" / NAME)


@on_disk
@pytest.mark.parametrize("case", ["size", "unlike", "stale copy", "no copy", "no version"])
async def test_the_whole_file_is_sent_when_a_difference_will_not_do(site, case):
    await site.publish(0)
    data = {"size": weights(1) + b"..", "unlike": np.random.default_rng(1).bytes(SIZE)}
    path, copy = site.write(5, data.get(case, weights(1))), site.folder / "0" / NAME
    if case == "stale copy":
        copy.write_bytes(weights(2))
    if case == "no copy":
        copy.unlink()
    file = await site.store.upload(RUN, path, (4 if case == "no version" else 0, copy))
    assert not file.HasField("base")
    await site.store.commit(version(5), [file])
    assert await site.read(5) == path.read_bytes()


@on_disk
async def test_a_chain_ends_at_its_limit(site, monkeypatch):
    monkeypatch.setattr(layout, "MAX_CHAIN", 3)
    files = [await site.publish(n, n - 1 if n else None, size=9999) for n in range(5)]
    assert [file.HasField("base") for file in files] == [False, True, True, False, True]


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("base", [None, 0])
async def test_a_damaged_chunk_is_named_spares_older_versions_and_can_be_repaired(site, how, base):
    await site.publish(0)
    file = await site.publish(1, base)
    site.damage_chunk(file, how)
    with pytest.raises(DamagedError, match=f"{NAME} of weights version 1 .*{file.chunks[0]}"):
        await site.read(1)
    assert list((site.folder / "out").iterdir()) == []
    assert await site.read(0) == weights(0)
    with pytest.raises(ConflictError):
        await site.store.commit(version(1), [await site.upload(2)])
    await site.store.commit(version(1), [await site.upload(1, base)], {"by": "second"})
    assert await site.read(1) == weights(1)
    assert (await site.store.manifest(version(1))).metadata == {"by": "first"}


@pytest.mark.parametrize("part", ["chunk", "manifest"])
async def test_nothing_more_is_built_on_a_damaged_base(site, part):
    root = await site.publish(0)
    await site.publish(1, 0)
    if part == "chunk":
        site.damage_chunk(root, "flipped")
    else:
        site.damage(f"{RUN}/weights/0.manifest", "flipped")
    with pytest.raises(DamagedError, match="weights version 1"):
        await site.read(1)
    for number, base in [(2, 1), (1, 0)]:
        assert not (await site.publish(number, base)).HasField("base")
        assert await site.read(number) == weights(number)


@pytest.mark.parametrize("how", ["flipped", "cut"])
async def test_a_damaged_manifest_is_named_and_can_be_repaired_or_pruned(site, how):
    for number in (0, 1):
        await site.publish(number, size=999)
        site.damage(f"{RUN}/weights/{number}.manifest", how)
    with pytest.raises(DamagedError, match="manifest of weights version 0"):
        await site.read(0)
    await site.publish(0, size=999)
    await site.store.prune(RUN, [version(1)])
    assert await site.numbers() == [0]
    assert await site.read(0) == weights(0, 999)


async def test_a_newer_format_is_refused_and_never_pruned_or_replaced(site):
    body = b'{"format": 2, "files": "something new"}'
    stored, key = digest_of(body).encode() + b"\n" + body, f"{RUN}/weights/0.manifest"
    site.objects.write(key, stored, durable=False)
    newer = pb.CommitVersionRequest(manifest=pb.Manifest(format=2, id=version(1)))
    for call in (
        site.read(0),
        site.publish(0, size=9),
        site.store.prune(RUN, [version(0)]),
        site.store.peer.call(site.stub.CommitVersion, newer),
    ):
        with pytest.raises(InputError, match=r"format 2.*Upgrade"):
            await call
    assert site.objects.read(key) == stored


async def test_pruning_keeps_bases_for_as_long_as_they_are_needed(site):
    files = [await site.publish(n, base) for n, base in enumerate([None, 0, 1, None])]
    assert await site.store.prune(RUN, [version(0), version(1), version(77)]) == 0
    assert await site.read(2) == weights(2)
    size = sum(map(site.stored_bytes, files[:3]))
    assert await site.store.prune(RUN, [version(n) for n in range(3)]) == size
    assert await site.numbers() == [3]
    assert sum(map(site.stored_bytes, files[:3])) == 0
    assert await site.read(3) == weights(3)


async def test_pruning_spares_an_upload_in_progress_and_its_base(site):
    await site.publish(0)
    same, difference = await site.upload(0), await site.upload(1, 0)
    await site.store.prune(RUN, [version(0)], grace_seconds=0)
    await site.store.commit(version(1), [difference])
    assert await site.read(1) == weights(1)
    await site.store.prune(RUN, [version(0), version(1)], grace_seconds=0)
    await site.store.commit(version(2), [same])
    assert await site.numbers() == [2]
    assert await site.read(2) == weights(0)


async def test_pruning_spares_a_version_that_is_being_fetched(site):
    await site.publish(0)
    await site.publish(1, 0)
    loop, read, pruned = asyncio.get_running_loop(), site.objects.read, []

    def prune_then_read(key):
        if "/uploads/" in key:
            prune = site.store.prune(RUN, [version(0), version(1)])
            pruned.append(asyncio.run_coroutine_threadsafe(prune, loop).result())
        return read(key)

    site.objects.read = prune_then_read
    assert await site.read(1) == weights(1)
    assert set(pruned) == {0}
    assert await site.store.prune(RUN, [version(0), version(1)]) > SIZE


async def test_what_dead_readers_and_writers_left_is_collected_in_time(site):
    await site.publish(0, size=1000)
    await site.publish(1, size=200)
    orphan = await site.upload(2, size=30)
    hold = pb.HoldVersionRequest(id=version(0), holder="a" * 32)
    await site.store.peer.call(site.stub.HoldVersion, hold)
    assert await site.store.prune(RUN, [version(0)]) == 0
    site.ahead = layout.HOLD_SECONDS + 1
    assert await site.store.prune(RUN, [version(0)]) == 1000
    site.ahead = ORPHAN_SECONDS + 1
    assert await site.store.prune(RUN, []) == orphan.size
    assert await site.read(1) == weights(1, 200)


async def test_a_file_that_a_version_uses_survives_a_drop_and_the_pruning_of_another(site):
    file = await site.publish(0, size=99)
    await site.store.commit(version(0, pb.KIND_STATE), [file])
    await site.store.prune(RUN, [version(0, pb.KIND_STATE)])
    drop = pb.DropUploadRequest(run=RUN, upload=file.upload)
    await site.store.peer.call(site.stub.DropUpload, drop)
    assert await site.read(0) == weights(0, 99)


async def test_a_drop_leaves_no_chunk_that_was_being_written_or_comes_later(site):
    chunk = pb.ChunkId(run=RUN, upload="a" * 32, digest=digest_of(b"late"))
    put, call = pb.PutChunkRequest(id=chunk, data=b"late"), site.store.peer.call
    write, begun, go_on = site.objects.write, threading.Event(), threading.Event()

    def slow_write(*arguments, **options):
        begun.set()
        go_on.wait(60)
        write(*arguments, **options)

    site.objects.write = slow_write
    putting = asyncio.create_task(call(site.stub.PutChunk, put))
    await asyncio.to_thread(begun.wait, 60)
    drop = pb.DropUploadRequest(run=RUN, upload=chunk.upload)
    dropping = asyncio.create_task(call(site.stub.DropUpload, drop))
    await asyncio.wait([dropping], timeout=0.3)
    go_on.set()
    await asyncio.gather(putting, dropping)
    with pytest.raises(NotFoundError, match="was removed"):
        await call(site.stub.PutChunk, put)
    assert site.stored_bytes(chunk) == 0


async def test_only_listed_blobs_past_their_grace_are_pruned(site):
    listed, other = [await site.store.put_blob(RUN, data) for data in (b"listed", b"other")]
    assert await site.store.prune(RUN, [], [listed]) == 0
    site.ahead = 3601
    assert await site.store.prune(RUN, [], [listed, "0" * 64]) == len(b"listed")
    assert await site.store.get_blob(RUN, other) == b"other"
    with pytest.raises(NotFoundError):
        await site.store.get_blob(RUN, listed)


@on_disk
async def test_putting_a_blob_again_renews_its_grace(site):
    digest = await site.store.put_blob(RUN, b"again")
    os.utime(next(site.folder.rglob(digest)), (0, 0))
    await site.store.put_blob(RUN, b"again")
    assert await site.store.prune(RUN, [], [digest]) == 0


@on_disk
async def test_pruning_lists_neither_blobs_nor_the_chunks_of_kept_versions(site):
    await site.store.put_blob(RUN, b"pixels")
    await site.publish(0, size=99)
    entries, listed = site.objects.entries, []
    site.objects.entries = lambda folder: listed.append(folder) or entries(folder)
    await site.store.prune(RUN, [], ["0" * 64])
    assert set(listed) == {f"{RUN}/{name}" for name in ("weights", "state", "holds", "partial")}


@on_disk
@pytest.mark.parametrize(
    "name", ["", "..", "../up", "/root", "a/b", "a\\b", "a\0", "a\n", "a" * 300]
)
async def test_names_never_become_paths(site, name):
    store, call, good = site.store, site.store.peer.call, await site.upload(0, size=9)
    before = set(site.folder.rglob("*"))

    def commit(**changes):
        fields = {field.name: value for field, value in good.ListFields()}
        return store.commit(version(0), [pb.File(**fields | changes)])

    chunk = pb.ChunkId(run=RUN, upload=name, digest=digest_of(b""))
    for attempt in (
        store.put_blob(name, b""),
        store.get_blob(RUN, name),
        store.versions(name, pb.KIND_WEIGHTS),
        store.manifest(pb.VersionId(run=name, kind=pb.KIND_WEIGHTS)),
        store.prune(name, []),
        store.prune(RUN, [], [name]),
        commit(name=name),
        commit(upload=name),
        commit(chunks=[name]),
        call(site.stub.PutChunk, pb.PutChunkRequest(id=chunk)),
        call(site.stub.GetChunk, pb.GetChunkRequest(id=chunk)),
        call(site.stub.DropUpload, pb.DropUploadRequest(run=RUN, upload=name)),
        call(site.stub.HoldVersion, pb.HoldVersionRequest(id=version(0), holder=name)),
        call(site.stub.ReleaseVersion, pb.ReleaseVersionRequest(id=version(0), holder=name)),
    ):
        with pytest.raises(InputError):
            await attempt
    assert set(site.folder.rglob("*")) == before


@on_disk
async def test_requests_past_a_limit_or_at_odds_with_themselves_are_refused(site):
    store, file = site.store, await site.publish(0, size=9)

    def changed(**changes):
        return pb.File(**{field.name: value for field, value in file.ListFields()} | changes)

    many = [changed(name=f"f{number}") for number in range(layout.MAX_FILES + 1)]
    for attempt, message in [
        (store.put_blob(RUN, bytes(layout.MAX_BLOB_BYTES + 1)), "at most"),
        (store.commit(version(1), many), "at most"),
        (store.commit(version(1), [file], {"a": "a" * layout.MAX_METADATA_BYTES}), "metadata"),
        (store.commit(version(1), [file, file]), "names that differ"),
        (store.commit(version(1), [changed(size=2**60)]), "one chunk for every"),
        (store.commit(version(1), [changed(base=1)]), "earlier version"),
        (store.commit(version(1), [changed(base=0, base_digest="0" * 64)]), "no difference"),
        (store.commit(version(-1), [file]), "number from 0"),
        (store.versions(RUN, pb.KIND_UNSPECIFIED), "KIND_WEIGHTS"),
        (store.prune("other", [version(0)]), "must be of run"),
        (store.prune(RUN, [], grace_seconds=float("nan")), "grace_seconds"),
    ]:
        with pytest.raises(InputError, match=message):
            await attempt
    with pytest.raises(DamagedError):
        await store.peer.call(site.stub.PutBlob, pb.PutBlobRequest(run=RUN, digest="0" * 64))
    assert await store.get_blob(RUN, await store.put_blob(RUN, bytes(layout.MAX_BLOB_BYTES)))
    assert await site.numbers() == [0]


@on_disk
async def test_a_full_queue_refuses_puts_until_it_has_room(site, monkeypatch):
    monkeypatch.setattr(server, "MAX_QUEUED_BYTES", 0)
    with pytest.raises(BusyError):
        await site.store.put_blob(RUN, b"late")
    monkeypatch.setattr(server, "MAX_QUEUED_BYTES", 1)
    assert await site.store.put_blob(RUN, b"late") == digest_of(b"late")


@pytest.mark.parametrize("site", ["s3"], indirect=True)
async def test_a_bucket_that_is_away_is_told_from_one_that_refuses(site):
    with pytest.raises(RunError, match="refused"):
        site.objects.write("long/" * 300, b"", durable=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        site.objects._store = seaweed.client(f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(UnreachableError, match="s3://"):
            await site.store.put_blob(RUN, b"pixels")


@pytest.mark.parametrize(("code", "tries"), [("RequestTimeout", 2), ("InvalidArgument", 1)])
async def test_a_slow_upload_is_sent_again_although_s3_calls_it_a_bad_request(code, tries):
    puts = []

    async def answer(request):
        if request.method != "PUT":
            return web.Response(text="<ListBucketResult></ListBucketResult>")
        puts.append(await request.read())
        if len(puts) == 1:
            return web.Response(status=400, text=f"<Error><Code>{code}</Code></Error>")
        return web.Response(headers={"ETag": '"1"'})

    async with RawTestServer(answer) as s3:
        keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
        variables = os.environ | keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3.port}"}
        with contextlib.ExitStack() as stack:
            started = service("checkpoints", "checkpoints.url=s3://bucket", env=variables)
            running = await asyncio.to_thread(stack.enter_context, started)
            store = Store(running.address, RpcConfig())
            with pytest.raises(RunError) if tries == 1 else contextlib.nullcontext():
                await store.put_blob(RUN, b"pixels")
            await store.close()
    assert puts == [b"pixels"] * tries


async def test_the_service_process_keeps_its_objects_under_the_prefix(s3):
    url = f"checkpoints.url=s3://{seaweed.BUCKET}/a/b/"
    with service("checkpoints", url, env=os.environ | s3) as running:
        store = Store(running.address, RpcConfig())
        digest = await store.put_blob(RUN, b"pixels")
        await store.close()
    stored = seaweed.client(s3["AWS_ENDPOINT_URL"]).get(f"a/b/{RUN}/blobs/{digest[:2]}/{digest}")
    assert stored.bytes() == b"pixels"


@pytest.mark.parametrize(
    ("url", "secret", "message"),
    [
        ("s3://absent", seaweed.SECRET, "bucket exists"),
        (f"s3://{seaweed.BUCKET}", "planted-wrong-secret", "keys"),
        ("gs://bucket", seaweed.SECRET, "s3://bucket/prefix"),
        (f"{__file__}/store", seaweed.SECRET, "Change checkpoints.url"),
    ],
    ids=["no bucket", "wrong secret", "unknown scheme", "under a file"],
)
def test_an_unusable_place_gets_one_message_at_the_start(s3, url, secret, message):
    variables = os.environ | s3 | {"AWS_SECRET_ACCESS_KEY": secret}
    port = free_port()
    done = surfrl(
        "serve", "checkpoints", "--port", port, f"checkpoints.url={url}", env=variables, timeout=60
    )
    assert done.returncode == 2
    assert message in done.stderr
    assert secret not in done.stderr and "Traceback" not in done.stderr


def test_a_bucket_without_credentials_is_refused_before_any_request(monkeypatch):
    monkeypatch.setattr("surfrl.checkpoints.bucket.S3Store", None)
    with pytest.raises(InputError, match="AWS_ACCESS_KEY_ID"):
        open_objects("s3://bucket")
