"""Which models run on the kernels."""

import functools
from typing import Any

import psutil
from torch import Tensor, nn

from surfrl.models.cpu.kernels import UNIT, Kernels, instructions, load_kernels
from surfrl.models.cpu.llama import Llama, is_llama
from surfrl.models.cpu.products import Linear
from surfrl.models.cpu.siglip import Siglip, is_siglip

_WIDE = 256  # a narrower model has little to gain, and keeps transformers' rounding
# The most that a model may take, since the engine copies it once, and the learner twice.
_MAX_BYTES, _MAX_MEMORY_SHARE = 1.5 * 2**30, 1 / 12


def speed_up(model: Any, decoder: Any, connector: str, learns: bool) -> Llama | None:
    """Moves the frozen vision parts to the kernels, and gives what stands in for the decoder.

    None leaves the model as it is.
    """
    flags = instructions(model.dtype) if model.device.type == "cpu" else ()
    fits = flags and is_llama(decoder) and _worth_copying(model)
    if not (kernels := load_kernels(model.dtype, flags) if fits else None):
        return None
    for encoder in filter(is_siglip, model.modules()):
        encoder.forward = Siglip(kernels, encoder)
    layer = model.get_submodule(connector) if connector else None
    if type(layer) is nn.Linear and not layer.in_features % UNIT:
        layer.forward = functools.partial(_project, kernels, Linear(kernels, layer))  # type: ignore[method-assign]
    return Llama(kernels, decoder, learns)


def _worth_copying(model: Any) -> bool:
    room = min(_MAX_BYTES, _MAX_MEMORY_SHARE * psutil.virtual_memory().total)
    small = sum(each.nbytes for each in model.parameters()) <= room
    return bool(small and model.config.get_text_config().hidden_size >= _WIDE)


def _project(kernels: Kernels, layer: Linear, inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2).to(kernels.dtype).contiguous()
    return layer.forward(rows)[0].view(*inputs.shape[:-1], -1)
