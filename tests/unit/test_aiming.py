import io
import random

import pytest
import torch
from PIL import Image

from surfrl.errors import InputError
from surfrl.learner.aiming import aim
from surfrl.models import weights
from tests.learning import Student, tiny_config, written
from tests.models import prompt_of

AIMING = "warm_start={episodes: explore, aim_episodes: 8, learning_rate: 1e-3}"


def page(shade, seed):
    """A busy page, in which a small square is dark or light."""
    image = Image.frombytes("RGB", (128, 128), random.Random(0).randbytes(3 * 128**2))
    image.paste((shade + seed,) * 3, (20, 20, 28, 28))
    image.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def batch_of(student, seeds, shades=(40, 200)):
    prompts = [prompt_of(student.processor, page(s, n), "Dark?") for n in seeds for s in shades]
    samples = [written(prompt, [5 + n % 2]) for n, prompt in enumerate(prompts)]
    return student.minibatch(samples, [1.0] * len(samples), prompts)


def first_matrices(student):
    tensors = weights.adapter_tensors(student.forward.policy).items()
    return {name: each.clone() for name, each in tensors if "lora_A" in name}


def narrow_values(student, items):
    """[items, tokens, rank], of the first layer's adapter for values."""
    seen, down = [], student.forward.policy.layers[0].self_attn.v_proj.lora_A["default"]
    with down.register_forward_hook(lambda *call: seen.append(call[2])), torch.no_grad():
        for item in items:
            student.forward.scores([item])
    return torch.stack(seen)


def test_aimed_adapters_pass_on_what_differs_in_new_screenshots_and_the_policy_stays():
    student = Student(config := tiny_config(AIMING))
    items = batch_of(student, range(10, 14)).items

    def contrast():
        values = narrow_values(student, items)
        return (values[0::2].mean(0) - values[1::2].mean(0)).norm() / values.mean(0).norm()

    before, scores = contrast(), student.forward.scores(items).logprobs
    aim(student.forward, [batch_of(student, range(4)).items], config)
    assert before < 0.1 and contrast() > 1
    assert torch.equal(student.forward.scores(items).logprobs, scores)


def test_only_the_values_adapters_change_and_alike_each_time():
    aimed = []
    for _ in range(2):
        student = Student(config := tiny_config(AIMING))
        start = first_matrices(student)
        aim(student.forward, [batch_of(student, range(2)).items], config)
        aimed.append(first_matrices(student))
    for name, matrix in aimed[0].items():
        assert torch.equal(matrix, aimed[1][name]) and matrix.isfinite().all()
        assert torch.equal(matrix, start[name]) != ("v_proj" in name)


def test_screenshots_that_are_all_the_same_change_nothing():
    student = Student(config := tiny_config(AIMING))
    start = first_matrices(student)
    aim(student.forward, [batch_of(student, [0, 0], shades=[40]).items], config)
    assert all(torch.equal(each, start[name]) for name, each in first_matrices(student).items())


@pytest.mark.parametrize(
    "setting",
    ["model.lora_rank=0", "model.lora_targets=[q_proj]", "warm_start.episodes=[]", "model.init=x"],
)
def test_settings_that_leave_nothing_to_aim_are_refused(setting):
    with pytest.raises(InputError, match="aim_episodes needs"):
        tiny_config(AIMING, setting)


def test_the_plain_path_is_refused():
    student = Student(config := tiny_config(AIMING, "model.name=tiny-gemma3"))
    with pytest.raises(InputError, match="aim_episodes=0"):
        aim(student.forward, [], config)
