"""The passes that are written out for CPUs, against transformers, peft and autograd."""

import asyncio
import random

import pytest
import torch
from structlog.testing import capture_logs

from surfrl.errors import RunError
from surfrl.models import weights
from surfrl.models.cpu import kernels, passes
from tests.learning import Student, sample, start_engine, tiny_config, written
from tests.models import png, prompt_of

EVERY_LAYER = "model.lora_targets=[q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]"
HAS = torch.cpu.get_capabilities()
pytestmark = pytest.mark.skipif(not HAS.get("avx2"), reason="these passes are for x86")


@pytest.fixture(autouse=True)
def for_tiny_models_too(monkeypatch):
    monkeypatch.setattr(passes, "_WIDE", 0)


@pytest.fixture(params=["this CPU's", "AVX2"])
def instructions(request, monkeypatch):
    if request.param == "AVX2":
        monkeypatch.setattr(passes, "instructions", lambda dtype: kernels._AVX2)


def stirred(policy):
    """A new model's gains are all 1, and its adapters and biases 0, which would hide faults."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in policy.named_parameters():
        if "norm" in name or "lora_B" in name or name.endswith("bias"):
            parameter.detach().add_(0.1 * torch.randn(parameter.shape, generator=generator))
    policy.base_loaded()


def pair(*overrides):
    """A student on these passes, and one in float32 under autograd."""
    plain = ["model.dtype=float32", "learner.activation_checkpointing=true"]
    students = Student(tiny_config(*overrides)), Student(tiny_config(*overrides, *plain))
    assert [bool(each.forward.policy._llama) for each in students] == [True, False]
    for student in students:
        stirred(student.forward.policy)
    return students


def batch_of(student, seed):
    """Trees with branches, over several bands."""
    rng = random.Random(seed)
    shown = [png(n) for n in range(3)] if student.processor.family.placeholder else "abc"
    prompts = [prompt_of(student.processor, each, "go " * rng.randint(1, 50)) for each in shown]
    replies = [(each, rng.choices(range(50), k=rng.randint(1, 40))) for each in prompts * 2]
    advantages = [rng.uniform(-1, 1) for _ in replies]
    return student.minibatch([written(*each) for each in replies], advantages, prompts)


def distance(students, seed):
    ours, theirs = (student.gradient(batch_of(student, seed)) for student in students)
    return (ours - theirs).norm() / theirs.norm()


@pytest.mark.parametrize(
    "overrides",
    [
        [EVERY_LAYER],
        ["model.lora_targets=[k_proj, up_proj]", "model.connector_rank=4", "model.lora_rank=5"],
        ["model.name=tiny-text", "agent.screenshots=false"],
    ],
)
def test_the_gradient_is_autograds(overrides, instructions):
    students = pair(*overrides)
    for seed in range(3):
        assert distance(students, seed) < 1e-4


@pytest.mark.skipif(not HAS.get("avx512_bf16"), reason="this CPU keeps to autograd in bfloat16")
def test_the_gradient_in_bfloat16_is_near_that_in_float32():
    assert distance(pair(EVERY_LAYER, "model.dtype=bfloat16"), 0) < 0.05


def test_three_threads_give_autograds_gradient_and_the_same_bits_each_time():
    students, threads = pair(EVERY_LAYER), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert distance(students, 0) < 1e-4
        assert torch.equal(*(students[0].gradient(batch_of(students[0], 1)) for _ in range(2)))
    finally:
        torch.set_num_threads(threads)


def test_a_weight_that_is_not_finite_stops_the_step():
    student, _ = pair(EVERY_LAYER)
    student.forward.policy.layers[0].self_attn.k_proj.lora_B["default"].weight.detach()[0] = (
        torch.nan
    )
    with pytest.raises(RunError, match="not finite"):
        student.updater.step(1, [batch_of(student, 0)])


def test_the_passes_follow_the_optimisers_steps_and_loaded_adapters():
    students = pair(EVERY_LAYER, "optimizer.learning_rate=0.01")
    for student in students:
        student.updater.step(1, [batch_of(student, 0)])
    assert distance(students, 1) < 0.01
    for student in students:
        weights.reset_adapters(student.forward.policy, 1)
    assert distance(students, 2) < 1e-4


async def test_the_engine_samples_what_transformers_layers_score():
    """The first four run at once and branch, and the last starts from a cached prefix."""
    _, plain = pair(EVERY_LAYER)
    engine = await start_engine(tiny_config(EVERY_LAYER))
    stirred(engine.policy)
    prompts = [prompt_of(plain.processor, png(1), "go " * 20, end) for end in "aaabc"]
    *first, last = (sample(engine, prompt, seed) for seed, prompt in enumerate(prompts))
    samples = [*await asyncio.gather(*first), await last]
    await engine.close()
    scored = plain.forward.scores(plain.minibatch(samples, [1] * 5, prompts).items).logprobs
    assert engine.policy._llama and engine.batcher.computed_tokens < 2 * len(prompts[0].ids)
    assert scored.tolist() == pytest.approx([p for own in samples for p in own.logprobs], abs=1e-4)


@pytest.mark.parametrize(
    "setting", ["model.lora_rank=0", "model.name=tiny-qwen3-vl", "learner.compile=always"]
)
def test_other_models_and_settings_keep_their_own_layers(setting):
    assert Student(tiny_config(setting)).forward.policy._llama is None


def test_without_a_compiler_the_model_keeps_its_own_layers_and_says_why(monkeypatch, tmp_path):
    monkeypatch.setattr(passes, "load_kernels", kernels.load_kernels.__wrapped__)
    for name in ("PATH", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with capture_logs() as events:
        student = Student(tiny_config())
    assert student.forward.policy._llama is None and student.gradient(batch_of(student, 0)).any()
    assert any("gcc" in event.get("cause", "") for event in events)
