"""The kernels' linear layers against float64, in shapes that leave ragged blocks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from torch.nn.functional import gelu

from surfrl.models.cpu import kernels
from surfrl.models.cpu.products import Linear

BUILDS = {
    "float32": (torch.float32, kernels.instructions(torch.float32)),
    "AVX2": (torch.float32, kernels.instructions(torch.float32) and kernels._AVX2),
    "bfloat16": (torch.bfloat16, kernels.instructions(torch.bfloat16)),
}
WIDTHS = st.integers(1, 10).map(lambda units: units * kernels.UNIT)


@pytest.fixture(params=BUILDS)
def built(request):
    dtype, flags = BUILDS[request.param]
    if not flags:
        pytest.skip("this CPU lacks the instructions")
    threads = torch.get_num_threads()
    yield kernels.load_kernels(dtype, flags)
    torch.set_num_threads(threads)


def adapted(inputs, outputs, rank, bias=True):
    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Linear(inputs, outputs, bias))
    config = LoraConfig(r=rank, lora_alpha=3, target_modules=["0"], init_lora_weights=False)
    return inject_adapter_in_model(config, model)[0]


def close(ours, true, built):
    tolerance = 1e-5 if built.dtype == torch.float32 else 0.03
    return (ours - true).norm() <= tolerance * true.norm()


@settings(max_examples=30)
@given(WIDTHS, WIDTHS, st.integers(2, 70), st.integers(1, 300), st.booleans(), st.integers(1, 3))
def test_a_layer_and_its_gradients_equal_pefts(built, inputs, outputs, rank, count, bias, threads):
    torch.set_num_threads(threads)
    layer = adapted(inputs, outputs, rank, bias)
    rows, gradient = (torch.randn(count, each).to(built.dtype) for each in (inputs, outputs))
    ours, stream = Linear(built, layer, learns=True), torch.randn(count, outputs)
    (plain, kept), to_rows = ours.forward(rows), torch.ones(count, inputs)
    made = [plain, ours.forward(rows, plus=stream)[0], ours.forward(rows, gelu=True)[0]]
    made += [*ours.backward(gradient, kept, to_rows, add=True), to_rows]

    true = layer.double()(rows := rows.double().requires_grad_())
    *to_adapter, to_true_rows = torch.autograd.grad(true, [*ours.trained, rows], gradient.double())
    wanted = [true, true + stream, gelu(true, approximate="tanh"), *to_adapter, to_true_rows + 1]
    assert [close(*pair, built) for pair in zip(made, wanted, strict=True)] == [True] * 6


def test_a_rows_bits_depend_neither_on_its_company_nor_on_the_threads(built):
    layer, rows = Linear(built, adapted(160, 208, 8)), torch.randn(500, 160).to(built.dtype)
    alone = layer.forward(rows[257:258])[0]
    torch.set_num_threads(3)
    assert torch.equal(layer.forward(rows)[0][257:258], alone)


def test_nan_stays_in_its_row_and_large_numbers_make_none(built):
    rows = (1e4 * torch.randn(9, 32)).to(built.dtype)
    rows[4, 0] = torch.nan
    outputs, _ = Linear(built, adapted(32, 48, 4)).forward(rows, gelu=True)
    assert outputs[4].isnan().all() and outputs.isfinite().sum() == 8 * 48
