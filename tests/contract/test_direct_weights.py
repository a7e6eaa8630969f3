"""Weights from a real learner straight to real replicas, over gloo."""

import asyncio
import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest

from surfrl.config.rpc import ServicesConfig
from surfrl.coordinator.clients.learner import Learner
from surfrl.coordinator.clients.replicas import Replicas
from surfrl.errors import RunError
from surfrl.inference import replica
from surfrl.learner.ranks import MEETING_VARIABLE
from surfrl.learner.server import LearnerServer
from surfrl.models import broadcasts
from surfrl.rpc.server import Service, serving
from surfrl.store.client import Store
from surfrl.v1.checkpoints_pb2 import KIND_WEIGHTS, File, VersionId
from surfrl.v1.common_pb2 import Broadcast
from surfrl.v1.inference_pb2 import ReceiveVersionRequest
from surfrl.v1.learner_pb2 import Example, TrainStepRequest
from surfrl.v1.learner_pb2_grpc import add_LearnerServiceServicer_to_server
from tests.engines.bench import FULL, LORA, SMALL, open_bench
from tests.learning import course_of, written
from tests.models import prompt_of
from tests.processes import service


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with service("checkpoints", f"checkpoints.url={tmp_path_factory.mktemp('store')}") as running:
        yield running.address


class Cluster:
    """A learner, and a replica for each back end. All but the store are in this process."""

    async def start(self, stack, store, folder, backends, model):
        settings = [*SMALL, *model, "inference.receive=gloo", "optimizer.learning_rate=1e-2"]
        self.course = course = await stack.enter_async_context(course_of(store, folder, *settings))
        config, thread = course.config, stack.enter_context(ThreadPoolExecutor(1))
        server = LearnerServer(course.trainer, course.trainer._ranks, thread)
        served = Service("surfrl.v1.LearnerService", server, add_LearnerServiceServicer_to_server)
        port = await stack.enter_async_context(serving(served, config.rpc, 0))
        services = ServicesConfig(learner=config.rpc.address(port))
        config = config.model_copy(update={"services": services})
        self.learner = Learner(config, course.run, SimpleNamespace(cloning_steps=0), lambda _: None)
        stack.push_async_callback(self.learner.close)
        shared = [each for each in settings if each.startswith("model.")]
        self.benches = [
            await stack.enter_async_context(
                open_bench(name, store, "model.image_side=128", *shared)
            )
            for name in backends
        ]
        addresses = [bench.address for bench in self.benches]
        self.replicas = Replicas(addresses, config.rpc, config.model, course.run, None, len)
        stack.push_async_callback(self.replicas.close)
        await self.learner.publish(0)
        await self.replicas.load(0)
        while not all(each.up for each in self.replicas._all):
            await asyncio.sleep(0.05)
        return self

    async def train(self, step):
        sample = written(prompt_of(self.course.processor, "Go"), [5, 6], version=-1)
        examples = [Example(sample=sample, advantage=1)]
        await self.learner.train(
            TrainStepRequest(run=self.course.run, step=step, examples=examples), []
        )

    async def load(self, version, asked):
        """Says whether the store was asked for any of the version's weights."""
        await self.replicas.load(version)
        for bench in self.benches:
            bench.run = self.course.run
            assert (await bench.generate("Go")).sample.version == version
        wanted = VersionId(run=self.course.run, kind=KIND_WEIGHTS, number=version)
        files = (await self.course.store.manifest(wanted)).files
        return any(set(file.chunks) & asked for file in files if ".safetensors" in file.name)


@pytest.fixture
def asked(monkeypatch):
    digests, get_chunk = set(), Store.get_chunk

    async def noted(self, request):
        digests.add(request.id.digest)
        return await get_chunk(self, request)

    monkeypatch.setattr(Store, "get_chunk", noted)
    monkeypatch.setattr(broadcasts, "_PIECE_BYTES", 100_000)
    return digests


async def test_every_engine_gets_proven_weights_without_the_store(store, tmp_path, asked):
    backends = ["embedded", "sglang-double", "vllm-double"]
    async with contextlib.AsyncExitStack() as stack:
        cluster = await Cluster().start(stack, store, tmp_path, backends, FULL)
        for step in (1, 2):
            await cluster.train(step)
            await cluster.replicas.receive(step, cluster.learner)
            assert not await cluster.load(step, asked)


async def test_the_store_stands_in_for_wrong_bytes_and_for_a_failed_group(
    store, tmp_path, asked, monkeypatch
):
    receive = replica._receive_weights

    def damaging(request, host, files, folder):
        receive(request, host, files, folder)
        for path in folder.iterdir():
            path.write_bytes(path.read_bytes()[:-4] + b"oops")

    def absent(*_):
        raise RunError("This replica never joined.")

    async with contextlib.AsyncExitStack() as stack:
        cluster = await Cluster().start(stack, store, tmp_path, ["embedded"], LORA)
        await cluster.train(1)
        with monkeypatch.context() as patch:
            patch.setattr(replica, "_receive_weights", damaging)
            await cluster.replicas.receive(1, cluster.learner)
        assert await cluster.load(1, asked)
        await cluster.train(2)
        with monkeypatch.context() as patch:
            patch.setattr(replica, "_receive_weights", absent)
            patch.setattr(broadcasts, "TIMEOUT", timedelta(seconds=1))
            with pytest.RaisesGroup(RunError):
                await cluster.replicas.receive(2, cluster.learner)
            assert await cluster.load(2, asked)
            await cluster.train(3)
        await cluster.replicas.receive(3, cluster.learner)
        assert not await cluster.load(3, asked)


RANK = """
import sys, torch
from pathlib import Path
from surfrl.learner.ranks import Ranks
from surfrl.learner.sending import send_weights
from surfrl.v1.common_pb2 import Broadcast
group = Broadcast(host="127.0.0.1", port=int(sys.argv[2]), name="group", size=2)
send_weights(Path(sys.argv[1]), group, Ranks(torch.device("cpu")), "127.0.0.1")
torch.distributed.destroy_process_group()
"""


def test_the_first_rank_passes_on_the_files_of_the_others(tmp_path):
    contents = {f"{n}.safetensors": os.urandom(1000 + n) for n in range(3)}
    folders, meeting = [tmp_path / name for name in "abc"], broadcasts.open_meeting("127.0.0.1")
    for folder in folders:
        folder.mkdir()
    for number, (name, data) in enumerate(contents.items()):
        (folders[number % 2] / name).write_bytes(data)
    shared = {"WORLD_SIZE": "2", MEETING_VARIABLE: f"file://{tmp_path}/ranks"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            command = [sys.executable, "-c", RANK, folders[rank], str(meeting.port)]
            own = os.environ | shared | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=own)))
            stack.callback(ranks[-1].kill)
        group = Broadcast(host="127.0.0.1", port=meeting.port, name="group", size=2)
        files = [File(name=name, size=len(data)) for name, data in contents.items()]
        request = ReceiveVersionRequest(broadcast=group, rank=1)
        replica._receive_weights(request, "127.0.0.1", files, folders[2])
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    assert {path.name: path.read_bytes() for path in folders[2].iterdir()} == contents
