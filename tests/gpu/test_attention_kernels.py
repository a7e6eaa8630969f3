import importlib.util

import numpy as np
import pytest
import torch

from surfrl.models import weights
from surfrl.models.attention import Forest
from surfrl.models.packing import pack
from surfrl.models.policy import Policy
from surfrl.models.tokens import Tokens
from tests.models import CPU, load_policy, png, prompt_of

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda")
STEM = list(range(300))
BRANCHED = [STEM + [1] * 140, STEM + [2] * 70, [9] * 257, [7]]


def forest_of(sequences, share):
    arrays = map(np.array, sequences)
    tokens = [Tokens(a, a, np.full(len(a), -1), np.zeros((3, len(a)), int), {}) for a in arrays]
    ends = pack(tokens, share).ends
    return Forest(ends, GPU), len(ends)


def output_and_gradients(kernel, length, dtype):
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(1, heads, length, 128, generator=generator).bfloat16().to(GPU, dtype)
        for heads in (8, 2, 2, 8)
    )
    output = kernel(*(each.requires_grad_() for each in inputs), 128**-0.5)
    return [each.float() for each in (output, *torch.autograd.grad(output, inputs, upstream))]


def assert_equals_sdpa(forest, kernel, length, dtype):
    """The error is relative to each tensor's norm. A wrong mask gives about 1."""
    expected = output_and_gradients(forest.dense, length, torch.float32)
    for own, exact in zip(output_and_gradients(kernel, length, dtype), expected, strict=True):
        assert (own - exact).norm() / exact.norm() < (0.02 if dtype == torch.bfloat16 else 0.005)


def test_flash_attention_equals_sdpa_on_packed_sequences():
    assert importlib.util.find_spec("flash_attn"), "pip install flash-attn --no-build-isolation"
    forest, length = forest_of(BRANCHED, share=False)
    assert_equals_sdpa(forest, forest.flash, length, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flex_attention_equals_sdpa_on_shared_prefixes_of_changing_length(dtype):
    for sequences in (BRANCHED, BRANCHED[:2], [[1, 2, 3], [1, 2, 4]]):
        forest, length = forest_of(sequences, share=True)
        assert_equals_sdpa(forest, forest.flex, length, dtype)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("name", ["tiny-qwen3-vl", "tiny-qwen2.5-vl"])
def test_a_model_in_bfloat16_on_a_gpu_agrees_with_float32_on_the_cpu(name, share):
    exact = load_policy(name, lora_rank=0)
    fast = Policy(exact.processor, GPU, torch.bfloat16)
    weights.load_base(fast)
    chats = [("Go", png(1, (1280, 768)), "a"), ("Go", png(1, (1280, 768)), "b", png(2))]
    packed = pack([exact.processor.tokens(prompt_of(exact.processor, *c)) for c in chats], share)
    with torch.no_grad():
        expected = exact.states(packed.tokens, Forest(packed.ends, CPU))
        states = fast.states(packed.tokens, Forest(packed.ends, GPU)).float().cpu()
    assert (states - expected).norm() / expected.norm() < 0.05
