"""Products with frozen weights that are laid out for oneDNN once, and not in every call."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from surfrl.models.hardware import has_bfloat16

_WIDE = 256  # a narrower model has little to gain, and keeps transformers' rounding
# The most that a model may take, since the engine copies it once, and the learner twice.
_MAX_BYTES, _MAX_MEMORY_SHARE = 1.5 * 2**30, 1 / 12
_SIGLIP_MLPS, _TANH_GELU = ("Idefics3VisionMLP", "SmolVLMVisionMLP"), "gelu_pytorch_tanh"
_TYPICAL_ROWS = 256  # of the inputs; the layout is chosen for this many, and serves any number


class Matrix:
    """A copy of a weight [outputs, inputs]. Its products carry no gradient."""

    def __init__(self, weight: Tensor) -> None:
        self._laid_out = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)

    def __call__(self, rows: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
        product = torch.ops.mkldnn._linear_pointwise.default
        then, kind = ("gelu", "tanh") if gelu else ("none", "")
        outputs: Tensor = product(rows, self._laid_out, bias, then, [], kind)
        return outputs


class Projection:
    """Linear layers that read the same input, with their adapters, as one layer.

    `gain` multiplies the inputs, and `order` says which output goes to each place.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        learns: bool,
        gain: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        self._gain, self._order = gain, order
        self._places = None if order is None else order.argsort()
        self._dtype = layers[0].weight.dtype
        self._adapted: list[tuple[float, slice, slice]] = []  # each one's scale, outputs and ranks
        self.trained: list[Tensor] = []
        self._outputs = self._ranks = 0
        for layer in layers:
            outputs = slice(self._outputs, self._outputs + layer.out_features)
            self._outputs = outputs.stop
            if hasattr(layer, "lora_A"):
                ranks = slice(self._ranks, self._ranks + layer.r["default"])
                self._ranks = ranks.stop
                self._adapted.append((layer.scaling["default"], outputs, ranks))
                self.trained += [layer.lora_A["default"].weight, layer.lora_B["default"].weight]
        self._versions: list[int] = []
        weight = self._ordered(self._gained(torch.cat([layer.weight for layer in layers])))
        self._forward = Matrix(weight)
        if learns:
            self._backward = Matrix(weight.T)

    def forward(self, rows: Tensor) -> tuple[Tensor, Any]:
        """[T, outputs] for [T, inputs], and what `backward` needs."""
        outputs = self._forward(rows)
        if not self.trained:
            return outputs, None
        self._follow_adapters()
        narrow = rows @ self._down.T
        return outputs.addmm_(narrow, self._up.T), (rows, narrow)

    def backward(self, gradient: Tensor, kept: Any) -> tuple[Tensor, list[Tensor]]:
        """The gradients of the inputs and of `trained`."""
        to_inputs = self._backward(gradient)
        if not self.trained:
            return to_inputs, []
        rows, narrow = kept
        to_narrow = gradient @ self._up
        to_down, to_up = (to_narrow.T @ rows).float(), (narrow.T @ gradient).float()
        if self._gain is not None:
            to_down *= self._gain
        if self._places is not None:
            to_up = to_up[:, self._places]
        to_trained = []
        for scale, outputs, ranks in self._adapted:
            to_trained += [to_down[ranks], to_up[ranks, outputs].T * scale]
        return to_inputs.addmm_(to_narrow, self._down), to_trained

    def _follow_adapters(self) -> None:
        """Joins the adapters' matrices anew if any has changed; torch counts each write."""
        versions = [tensor._version for tensor in self.trained]
        if versions == self._versions:
            return
        up = torch.zeros(self._outputs, self._ranks, dtype=self._dtype)
        for (scale, outputs, ranks), own in zip(self._adapted, self.trained[1::2], strict=True):
            up[outputs, ranks] = own * scale
        self._down, self._up = self._gained(torch.cat(self.trained[::2])), self._ordered(up)
        self._versions = versions

    def _gained(self, weight: Tensor) -> Tensor:
        return (weight if self._gain is None else weight * self._gain).to(self._dtype)

    def _ordered(self, weight: Tensor) -> Tensor:
        return weight if self._order is None else weight[self._order]


def worth_copying(model: Any) -> bool:
    """Whether oneDNN computes in the model's precision here, and the copies are small."""
    native = {
        torch.float32: torch.cpu.get_capabilities().get("avx2"),
        torch.bfloat16: has_bfloat16(torch.device("cpu")),
    }
    usable = model.device.type == "cpu" and torch.backends.mkldnn.is_available()
    wide = model.config.get_text_config().hidden_size >= _WIDE
    room = min(_MAX_BYTES, _MAX_MEMORY_SHARE * psutil.virtual_memory().total)
    small = sum(each.nbytes for each in model.parameters()) <= room
    return bool(usable and native[model.dtype] and wide and small)


def lay_out(modules: Iterable[Any]) -> None:
    """The frozen linear layers among these, through which no gradient may have to pass."""
    for module in modules:
        if type(module) is nn.Linear and not module.weight.requires_grad:
            module.forward = functools.partial(Matrix(module.weight), bias=module.bias)  # type: ignore[method-assign]
        elif type(module).__name__ in _SIGLIP_MLPS and module.config.hidden_act == _TANH_GELU:
            module.forward = functools.partial(_mlp, module)


def _mlp(module: Any, rows: Tensor) -> Any:
    """With the activation inside the first product."""
    return module.fc2(module.fc1(rows, gelu=True))
