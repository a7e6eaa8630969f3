"""The adapter on the connector, and its aim."""

import io
import itertools
import random

import pytest
import torch
from PIL import Image

from surfrl.errors import InputError
from surfrl.learner import aiming
from surfrl.learner.ranks import Ranks
from surfrl.learner.updates import Updater
from surfrl.models import weights
from tests.learning import Student, tiny_config, written
from tests.models import CPU, prompt_of

CONNECTOR = "model.connector_rank=8"


def page(shade, seed):
    """A busy page, in which a small square is dark or light."""
    image = Image.frombytes("RGB", (128, 128), random.Random(0).randbytes(3 * 128**2))
    image.paste((shade + seed,) * 3, (20, 20, 28, 28))
    image.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def batch_of(student, seeds):
    prompts = [prompt_of(student.processor, page(s, n), "Dark?") for n in seeds for s in (40, 200)]
    samples = [written(prompt, [5 + n % 2]) for n, prompt in enumerate(prompts)]
    return student.minibatch(samples, [1.0] * len(samples), prompts)


def pictures_of(mini):
    return [picture for item in mini.items for picture in item.whole.shown()]


def test_an_aimed_adapter_passes_on_what_differs_in_new_screenshots_and_the_policy_stays():
    student = Student(tiny_config(CONNECTOR))
    policy, new = student.forward.policy, batch_of(student, range(10, 14))

    def contrast():
        values = policy.connector.lora_A["default"](torch.stack(policy.features(pictures_of(new))))
        return (values[0::2].mean(0) - values[1::2].mean(0)).norm() / values.mean(0).norm()

    before, scores = contrast(), student.forward.scores(new.items).logprobs
    aiming.aim(student.forward, Ranks(CPU), [pictures_of(batch_of(student, range(4)))])
    assert before < 0.2 and contrast() > 1
    assert torch.equal(student.forward.scores(new.items).logprobs, scores)


def test_screenshots_that_look_the_same_leave_the_adapter_as_it_was():
    student = Student(tiny_config(CONNECTOR))
    down = student.forward.policy.connector.lora_A["default"].weight
    start, picture = down.clone(), pictures_of(batch_of(student, [0]))[0]
    for tasks in ([], [[picture]], [[picture] * 3]):
        aiming.aim(student.forward, Ranks(CPU), tasks)
        assert torch.equal(down, start)


@pytest.mark.parametrize(("tasks", "rank"), [(1, 4), (2, 32), (5, 32)])
def test_each_task_gets_uncorrelated_components_without_its_mean(tasks, rank):
    torch.manual_seed(0)
    inputs = [3 * torch.randn(2, 600) + torch.randn(20, 2, 600) for _ in range(tasks)]
    matrix, count = aiming._fit(inputs, rank), min(rank, 16)
    for number, own in enumerate(inputs):
        values = (own @ matrix.T).roll(-number * count, 2)
        assert values.mean(0).abs().max() < 0.01
        rows = values.flatten(0, 1)
        expected = torch.diag((torch.arange(rank) < count) * rank / count)
        torch.testing.assert_close(rows.T @ rows / len(rows), expected, atol=0.02, rtol=0)


def test_only_cloning_trains_the_adapter_and_the_towers_output_is_computed_once():
    student = Student(config := tiny_config(CONNECTOR))
    policy, calls, seen = student.forward.policy, [], []
    policy.model.model.vision_model.register_forward_hook(lambda *call: calls.append(call))
    updater = Updater(config, student.forward, Ranks(CPU), cloning_steps=2)
    for step in (1, 2, 3):
        updater.step(step, [batch_of(student, [0])])
        seen.append({name: t.clone() for name, t in weights.version_tensors(policy).items()})
    cloned, rewarded = (
        {name for name in old if not torch.equal(old[name], new[name])}
        for old, new in itertools.pairwise(seen)
    )
    assert cloned - rewarded == {name for name in seen[0] if "connector" in name} != set()
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("setting", "fix"),
    [
        ("model.lora_rank=0", "model.connector_rank=0"),
        ("model.name=tiny-qwen3-vl", "model.connector_rank=0"),
        ("inference.engine=vllm", "inference.engine=embedded"),
    ],
)
def test_what_cannot_have_the_adapter_is_refused(setting, fix):
    with pytest.raises(InputError, match=fix):
        Student(tiny_config(CONNECTOR, setting))
