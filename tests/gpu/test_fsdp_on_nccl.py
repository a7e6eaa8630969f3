import uuid

import pytest
import torch
from safetensors.torch import load_file

from surfrl.config.loading import load_config
from surfrl.models.processor import Processor
from surfrl.rpc.client import Peer
from surfrl.store.client import Store
from surfrl.v1 import learner_pb2 as pb
from surfrl.v1.checkpoints_pb2 import KIND_WEIGHTS, VersionId
from surfrl.v1.common_pb2 import Sample
from surfrl.v1.learner_pb2_grpc import LearnerServiceStub
from tests import runs
from tests.models import png, prompt_of
from tests.processes import service

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

GPUS = 2
# Behaviour cloning reads no sampler's log-probabilities, so the batches can be made up.
SETTINGS = (
    *("model.name=tiny-qwen3-vl", "model.lora_rank=0", "model.train_vision=true"),
    *("algorithm.name=filtered_bc", "algorithm.max_logprob_gap=100"),
    *("optimizer.learning_rate=0.001", "learner.micro_batch_tokens=128"),
)


def batch(processor, step):
    """Three examples, one with an image: ranks get unequal work, and one gets no image."""
    examples = []
    for index, chat in enumerate([("Look", png(step)), ("Only text " * 9,), ("Short",)]):
        prompt = prompt_of(processor, *chat)
        sample = Sample(
            prompt_ids=prompt.ids,
            images=[picture.digest for picture in prompt.pictures],
            token_ids=[10 + step, 20 + index, 30],
            logprobs=[-6.0] * 3,
            version=step - 1,
            temperature=1,
        )
        examples.append(pb.Example(sample=sample, advantage=1, group=index))
    return examples


async def train(address, folder, run, steps, *overrides):
    """The last step's result, and how far the weights then are from the model's own."""
    overrides = (*SETTINGS, f"services.checkpoints={address}", *overrides)
    config = load_config(None, overrides)
    processor, store = Processor(config.model), Store(address, config.rpc)
    with service("learner", *overrides) as learner:
        peer = Peer("learner", learner.address, config.rpc)
        stub = LearnerServiceStub(peer.channel)
        opening = pb.OpenRunRequest(
            run=run, config_json=config.model_dump_json(), committed=steps[0] - 1
        )
        assert (await peer.call(stub.OpenRun, opening, timeout=600)).version == steps[0] - 1
        for step in steps:
            await store.put_blob(run, png(step))
            request = pb.TrainStepRequest(run=run, step=step, examples=batch(processor, step))
            result = await peer.call(stub.TrainStep, request, timeout=600)
        await peer.close()
    flat = []
    for number in (0, steps[-1]):
        place = folder / uuid.uuid4().hex
        place.mkdir()
        await store.fetch(VersionId(run=run, kind=KIND_WEIGHTS, number=number), place)
        tensors = {k: v for file in place.glob("*.safetensors") for k, v in load_file(file).items()}
        flat.append(torch.cat([tensors[name].float().flatten() for name in sorted(tensors)]))
    await store.close()
    return result, flat[1] - flat[0]


def assert_alike(first, second, tolerance):
    assert first[0].loss == pytest.approx(second[0].loss, rel=tolerance)
    assert first[0].grad_norm == pytest.approx(second[0].grad_norm, rel=tolerance)
    # Adam magnifies rounding where a gradient is near 0, so the update is compared as a whole.
    assert torch.cosine_similarity(first[1], second[1], 0) > 1 - tolerance


@pytest.mark.parametrize(
    ("dtype", "tolerance", "more"),
    [
        ("float32", 0.002, ()),
        ("bfloat16", 0.05, ("learner.activation_checkpointing=true",)),
        ("bfloat16", 0.05, ("learner.cpu_offload=true",)),
    ],
)
async def test_two_ranks_train_as_one_does(store, tmp_path, dtype, tolerance, more):
    precision, steps = f"model.dtype={dtype}", [1, 2, 3]
    one = await train(store, tmp_path, uuid.uuid4().hex, steps, precision)
    two = await train(store, tmp_path, uuid.uuid4().hex, steps, precision, "learner.ranks=2", *more)
    assert_alike(one, two, tolerance)


async def test_a_save_resumes_on_another_number_of_ranks(store, tmp_path):
    exact, run = "model.dtype=float32", uuid.uuid4().hex
    for step, ranks in ((1, 2), (2, 1), (3, 2)):
        resumed = await train(store, tmp_path, run, [step], exact, f"learner.ranks={ranks}")
    assert_alike(await train(store, tmp_path, uuid.uuid4().hex, [1, 2, 3], exact), resumed, 0.002)


def test_a_replica_gets_its_weights_straight_from_the_learners_gpu(tmp_path):
    with runs.Training(tmp_path / "run", "inference.receive=nccl", "run.steps=3") as training:
        assert training.process.wait() == 0, training.output
    assert not [each for each in runs.summary(training.folder)["warnings"] if "store" in each]
    assert any("version received" in path.read_text() for path in training.folder.glob("logs/*"))
