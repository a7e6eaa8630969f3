"""The checkpoints process, killed and out of space."""

import asyncio
import contextlib
import os
import random
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from surfrl.config.rpc import RpcConfig
from surfrl.errors import RunError
from surfrl.host.ports import free_port
from surfrl.store.client import Store
from surfrl.store.layout import CHUNK_BYTES
from surfrl.v1 import checkpoints_pb2 as pb
from tests.processes import listening, service

HALF_CHUNK = CHUNK_BYTES // 2

# Dies as by SIGKILL just before its Nth fsync: every point at which a save changes state.
DYING = """
import itertools, os, runpy, signal, sys
calls, last, fsync = itertools.count(1), int(sys.argv.pop(1)), os.fsync
def dying(descriptor):
    if next(calls) >= last:
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)
os.fsync = dying
runpy.run_module("surfrl.checkpoints", run_name="__main__")
"""


def version(number):
    return pb.VersionId(run="run", kind=pb.KIND_WEIGHTS, number=number)


def content(number, size):
    return random.Random(number).randbytes(size)


async def save(store, folder, number, size):
    (folder / "weights").write_bytes(content(number, size))
    await store.commit(version(number), [await store.upload("run", folder / "weights")])


async def read(store, folder, number):
    await store.fetch(version(number), folder / "out")
    return (folder / "out" / "weights").read_bytes()


@contextlib.asynccontextmanager
async def started(prefix, root, port=None, patience=60):
    port = port or free_port()
    command = [*prefix, "--tethered", "--port", str(port), f"checkpoints.url={root}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        while not listening(port):
            assert process.poll() is None
            await asyncio.sleep(0.05)
        store = Store(f"127.0.0.1:{port}", RpcConfig(patience_seconds=patience))
        try:
            yield store, process
        finally:
            await store.close()


# A file of two chunks is synced 2 times, its folders 4, the manifest once and its folders 3.
@pytest.mark.parametrize(("fsync", "visible"), [(2, []), (4, []), (7, []), (8, [0])])
async def test_a_save_that_is_killed_leaves_a_whole_version_or_none(tmp_path, fsync, visible):
    root, port = tmp_path / "store", free_port()
    dying = [sys.executable, "-c", DYING, str(fsync)]
    async with started(dying, root, port, patience=300) as (store, process):
        saving = asyncio.create_task(save(store, tmp_path, 0, 3 * HALF_CHUNK))
        assert await asyncio.to_thread(process.wait, 120) == -9
        with service("checkpoints", f"checkpoints.url={root}") as other:
            witness = Store(other.address, RpcConfig())
            assert await witness.versions("run", pb.KIND_WEIGHTS) == visible
            for number in visible:
                assert await read(witness, tmp_path, number) == content(number, 3 * HALF_CHUNK)
            await witness.close()
        with service("checkpoints", f"checkpoints.url={root}", port=port):
            await saving
            assert await read(store, tmp_path, 0) == content(0, 3 * HALF_CHUNK)
            for leftover in root.glob("run/partial/*"):
                os.utime(leftover, (0, 0))
            await store.prune("run", [])
    assert list(root.glob("run/partial/*")) == []


async def test_a_hold_outlives_a_kill(tmp_path):
    for first in (True, False):
        with service("checkpoints", f"checkpoints.url={tmp_path}/store") as running:
            store = Store(running.address, RpcConfig())
            if first:
                await save(store, tmp_path, 0, 100)
                hold = store.peer.channel.unary_unary("/surfrl.v1.CheckpointsService/HoldVersion")
                await hold(
                    pb.HoldVersionRequest(id=version(0), holder="a" * 32).SerializeToString()
                )
                running.process.kill()
            else:
                assert await store.prune("run", [version(0)]) == 0
                assert await read(store, tmp_path, 0) == content(0, 100)
            await store.close()


async def test_a_full_disk_is_reported_loses_nothing_and_works_again_with_space(tmp_path):
    (root := tmp_path / "small").mkdir()
    small = ["bwrap", "--dev-bind", "/", "/", "--size", str(8 * HALF_CHUNK), "--tmpfs", str(root)]
    async with started([*small, sys.executable, "-m", "surfrl.checkpoints"], root) as (store, box):
        inside = Path(f"/proc/{psutil.Process(box.pid).children()[0].pid}/root{root}")
        await save(store, tmp_path, 0, HALF_CHUNK)
        (ballast := inside / "ballast").write_bytes(bytes(4 * HALF_CHUNK))
        with pytest.raises(RunError, match="is full"):
            await save(store, tmp_path, 1, 5 * HALF_CHUNK)

        with pytest.raises(OSError, match="No space left"):
            ballast.write_bytes(bytes(8 * HALF_CHUNK))
        with pytest.raises(RunError, match="is full"):
            await store.put_blob("run", bytes(3 * HALF_CHUNK))
        with pytest.raises(RunError, match="No space left"):
            await store.fetch(version(0), inside / "copy")
        assert await store.versions("run", pb.KIND_WEIGHTS) == [0]
        assert await read(store, tmp_path, 0) == content(0, HALF_CHUNK)

        ballast.unlink()
        await save(store, tmp_path, 1, 5 * HALF_CHUNK)
        assert await read(store, tmp_path, 1) == content(1, 5 * HALF_CHUNK)
