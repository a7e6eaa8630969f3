import contextlib
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from surfrl.errors import InputError, NotReadyError, RunError
from surfrl.host.ports import free_port
from surfrl.learner.server import LearnerServer
from surfrl.models.processor import Processor
from surfrl.rpc.client import Peer
from surfrl.store.client import Store
from surfrl.v1 import learner_pb2 as pb
from surfrl.v1.checkpoints_pb2 import KIND_STATE, KIND_WEIGHTS, VersionId
from surfrl.v1.learner_pb2_grpc import LearnerServiceStub
from tests.learning import ONE_THREAD, TINY, tiny_config, written
from tests.models import png, prompt_of
from tests.processes import service

WHOLE = ["model.name=tiny-qwen3-vl", "model.lora_rank=0", "model.train_vision=true"]
LORA = ["model.lora_rank=3"]  # does not divide evenly over two ranks
AIMED = [*LORA, "model.connector_rank=5", "algorithm.name=filtered_bc"]
SPLIT = ["learner.micro_batch_tokens=60", "learner.probe_tokens=8"]


@pytest.fixture(scope="module")
def store_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def store_address(store_folder):
    with service("checkpoints", f"checkpoints.url={store_folder}") as running:
        yield running.address


def learner(store_address, *overrides):
    settings = [*TINY, *ONE_THREAD, *SPLIT, f"services.checkpoints={store_address}", *overrides]
    return service("learner", *settings)


@contextlib.contextmanager
def second_node(store_address, *overrides):
    """It serves no RPC, so there is nothing to wait for."""
    settings = [*TINY, *ONE_THREAD, *SPLIT, f"services.checkpoints={store_address}", *overrides]
    command = [sys.executable, "-m", "surfrl.cli", "serve", "learner", "--port", str(free_port())]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen([*command, *settings, "learner.node=1"], env=environment) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def single(store_address):
    with learner(store_address, *LORA) as running:
        yield running


class Client:
    def __init__(self, running, store_address, run, *overrides):
        self.config, self.run = tiny_config("optimizer.learning_rate=1e-3", *overrides), run
        self.peer = Peer("learner", running.address, self.config.rpc)
        self.stub, self.store = (
            LearnerServiceStub(self.peer.channel),
            Store(store_address, self.config.rpc),
        )
        self.processor = Processor(self.config.model)

    async def open(self, committed=0):
        request = pb.OpenRunRequest(
            run=self.run, config_json=self.config.model_dump_json(), committed=committed
        )
        return (await self.peer.call(self.stub.OpenRun, request, timeout=300)).version

    async def train(self, step, advantage=1.0, version=-1):
        """Step 1 has an odd number of micro-batches and a screenshot that two of them show, 2 has
        one image in all, 3 has one example."""
        chats = [(png(step), "Go"), ("Words alone, " * 3,), ("x" * 40, png(1))][: 4 - min(step, 3)]
        examples = []
        for group, chat in enumerate(chats):
            for image in (part for part in chat if isinstance(part, bytes)):
                await self.store.put_blob(self.run, image)
            made = written(prompt_of(self.processor, *chat), [5 + group, 6, step], version=version)
            examples.append(pb.Example(sample=made, advantage=advantage - group, group=group))
        request = pb.TrainStepRequest(run=self.run, step=step, examples=examples)
        if self.config.model.connector_rank and step == 1:
            request.aims.add(images=[await self.store.put_blob(self.run, png(n)) for n in range(3)])
        return await self.peer.call(self.stub.TrainStep, request, timeout=300)

    async def weights(self, number, folder):
        folder = folder / f"{self.run}-{number}"
        await self.store.fetch(VersionId(run=self.run, kind=KIND_WEIGHTS, number=number), folder)
        tensors = {
            k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()
        }
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize(
    ("model", "nodes"),
    [
        pytest.param(WHOLE, 1, id="whole"),
        pytest.param([*LORA, "algorithm.kl=0.1"], 1, id="lora", marks=pytest.mark.slow),
        pytest.param(AIMED, 1, id="aimed", marks=pytest.mark.slow),
        pytest.param(["model.name=tiny-gemma3"], 1, id="plain", marks=pytest.mark.slow),
        pytest.param(WHOLE[:2], 2, id="two-nodes", marks=pytest.mark.slow),
    ],
)
async def test_several_ranks_equal_one_and_each_resumes_the_others_save(
    store_address, tmp_path, model, nodes
):
    with contextlib.ExitStack() as stack:
        sharded = ["learner.ranks=2", "learner.activation_checkpointing=true"]
        if nodes > 1:
            sharded += ["learner.nodes=2", f"learner.rendezvous=127.0.0.1:{free_port()}"]
            stack.enter_context(second_node(store_address, *model, *sharded))
        services = [stack.enter_context(learner(store_address, *model, *r)) for r in ([], sharded)]
        runs, results = [uuid.uuid4().hex for _ in services], []
        for running, run in zip(services, runs, strict=True):
            client = Client(running, store_address, run, *model)
            await client.open()
            results.append([await client.train(step) for step in (1, 2, 3)])
            await client.open(committed=3)  # which waits for the save
        swapped = [
            Client(running, store_address, run, *model)
            for running, run in zip(reversed(services), runs, strict=True)
        ]
        for client in swapped:
            assert await client.open(committed=3) == 3
            await client.train(4)
    for one, two in zip(*results, strict=True):
        assert (two.loss, two.grad_norm) == pytest.approx((one.loss, one.grad_norm), rel=1e-3)
    for number in (3, 4):
        start = await swapped[0].weights(number - 3, tmp_path)
        one, two = [await client.weights(number, tmp_path) for client in swapped]
        assert (one - two).norm() < 0.005 * (one - start).norm()


async def test_a_rank_that_died_between_steps_ends_the_learner_and_not_the_run(monkeypatch):
    """An error in the reply would end the run, where an exit has the learner started again."""

    def lost(_):
        raise RuntimeError("Connection closed by peer")

    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)
    ranks, trainer = SimpleNamespace(size=2, broadcast=lost), SimpleNamespace(train=None)
    with ThreadPoolExecutor(1) as thread, pytest.raises(RuntimeError):
        await LearnerServer(trainer, ranks, thread).TrainStep(pb.TrainStepRequest(), None)
    assert exits == [1]


async def test_a_repeated_step_trains_once_and_a_step_out_of_turn_is_refused(single, store_address):
    client = Client(single, store_address, "repeat", *LORA)
    with pytest.raises(NotReadyError):
        await client.train(1)
    await client.open()
    assert await client.train(1) == await client.train(1)
    with pytest.raises(NotReadyError):
        await client.train(3)
    assert await client.store.versions("repeat", KIND_WEIGHTS) == [0, 1]


async def test_a_version_number_never_names_two_sets_of_weights(single, store_address, tmp_path):
    client = Client(single, store_address, "taken", *LORA)
    await client.open()
    first = await client.train(1)
    published = await client.weights(1, tmp_path)
    assert await client.open() == 0
    assert await client.train(1, advantage=-5) == first
    empty = pb.TrainStepRequest(run="taken", step=2)
    await client.peer.call(client.stub.TrainStep, empty)
    assert torch.equal(await client.weights(2, tmp_path), published)


async def test_a_damaged_save_is_passed_over_for_the_one_before(
    single, store_address, store_folder
):
    client = Client(single, store_address, "damaged", *LORA)
    await client.open()
    for step in (1, 2):
        await client.train(step)
    assert await client.open(committed=2) == 2
    save = await client.store.manifest(VersionId(run="damaged", kind=KIND_STATE, number=2))
    [chunk] = store_folder.glob(f"damaged/uploads/*/{save.files[0].chunks[0]}")
    chunk.write_bytes(chunk.read_bytes()[:-1])
    assert await client.open(committed=2) == 1


async def test_too_wide_a_gap_stops_the_step_and_publishes_nothing(single, store_address):
    client = Client(single, store_address, "gap", *LORA)
    await client.open()
    with pytest.raises(RunError, match="Sampler and learner disagree"):
        await client.train(1, version=0)
    assert await client.store.versions("gap", KIND_WEIGHTS) == [0]


async def test_another_model_and_a_malformed_batch_are_refused(single, store_address):
    with pytest.raises(InputError, match=r"model\.lora_rank=3"):
        await Client(single, store_address, "other").open()
    client = Client(single, store_address, "malformed", *LORA)
    await client.open()
    prompt = prompt_of(client.processor, "Go")
    for sample in (
        written(prompt, []),
        written(prompt, [10**6]),
        written(prompt, [1], float("nan")),
    ):
        request = pb.TrainStepRequest(run="malformed", step=1, examples=[pb.Example(sample=sample)])
        with pytest.raises(InputError):
            await client.peer.call(client.stub.TrainStep, request)
    assert (await client.train(1)).grad_norm > 0
