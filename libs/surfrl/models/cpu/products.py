"""Frozen linear layers with their adapters, and norms, on the kernels."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from surfrl.models.cpu.kernels import UNIT, Kernels

_NUMBERS, _FLOATS, _GELU = range(3)  # what a product writes, as in products.c


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("frozen", "down", "up", "bias")),
        *((name, ctypes.c_long) for name in ("inputs", "outputs", "rank")),
    )


class _Way:
    """A layer's matrices, laid out for the forward pass or, `turned`, for the backward one."""

    def __init__(
        self, kernels: Kernels, weight: Tensor, bias: Tensor | None, rank: int, turned: bool
    ) -> None:
        self._kernels, self._rank, self._turned = kernels, rank, turned
        self.outputs, self._inputs = weight.T.shape if turned else weight.shape
        self._frozen = kernels.empty(self.outputs, self._inputs)
        self._down, self._up = kernels.empty(rank, self._inputs), kernels.empty(self.outputs, rank)
        self._bias = None if bias is None else bias.float()
        self._lay_out(self._frozen, weight, 1.0)
        parts = self._frozen, self._down, self._up, self._bias
        addresses = (None if each is None else each.data_ptr() for each in parts)
        self.layer = _Layer(*addresses, self._inputs, self.outputs, rank)

    def adapt(self, down: Tensor, up: Tensor, scale: float) -> None:
        self._lay_out(self._up if self._turned else self._down, down, 1.0)
        self._lay_out(self._down if self._turned else self._up, up, scale)

    def __call__(self, rows: Tensor, into: Tensor, plus: Tensor | None, gelu: bool) -> Tensor:
        """Gives the adapter's narrow rows."""
        count, width = rows.shape
        assert width == self._inputs and rows.dtype == self._kernels.dtype
        narrow = self._kernels.empty(count, self._rank)
        kind = _GELU if gelu else _FLOATS if into.dtype == torch.float32 else _NUMBERS
        inputs, outputs = (rows, rows.stride(0), count), (into, into.stride(0), kind)
        self._kernels("linear", self.layer, *inputs, narrow, plus, *outputs)
        return narrow

    def _lay_out(self, to: Tensor, weight: Tensor, scale: float) -> None:
        self._kernels("lay_out", to, weight.float().contiguous(), *to.shape, self._turned, scale)


class Linear:
    """It copies the layer's frozen weight, twice if it `learns`, and follows its adapter."""

    def __init__(self, kernels: Kernels, layer: Any, learns: bool = False) -> None:
        self._kernels, self.trained, self._rank = kernels, [], 0
        if hasattr(layer, "lora_A"):
            self.trained = [layer.lora_A["default"].weight, layer.lora_B["default"].weight]
            self._scale, self._rank = float(layer.scaling["default"]), layer.r["default"]
        self._spare, self._versions = -self._rank % UNIT, (-1, -1)
        weight, rank = layer.weight.float(), self._rank + self._spare
        self._ways = [_Way(kernels, weight, layer.bias, rank, turned=False)]
        if learns:
            self._ways.append(_Way(kernels, weight, None, rank, turned=True))
        self.width: int = layer.out_features

    def forward(
        self,
        rows: Tensor,
        into: Tensor | None = None,
        plus: Tensor | None = None,  # in float32, which the outputs then have too
        gelu: bool = False,
    ) -> tuple[Tensor, Any]:
        """[T, outputs] for [T, inputs], and what `backward` needs."""
        if self.trained:
            self._follow_adapter()
        if plus is not None:
            into = torch.empty_like(plus)
        elif into is None:
            into = self._kernels.empty(rows.shape[0], self.width)
        narrow = self._ways[0](rows, into, plus, gelu)
        return into, (rows, narrow) if self.trained else None

    def backward(
        self, gradient: Tensor, kept: Any, into: Tensor, add: bool = False
    ) -> list[Tensor]:
        """Writes or adds the inputs' gradient to `into`, and gives those of `trained`."""
        to_narrow = self._ways[1](gradient, into, into if add else None, False)
        if not self.trained:
            return []
        (rows, narrow), rank = kept, self._rank + self._spare
        down, up = torch.empty(rank, rows.shape[1]), torch.empty(self.width, rank)
        forward = rows, rows.stride(0), narrow
        backward = to_narrow, gradient, gradient.stride(0), rows.shape[0]
        layer = self._ways[0].layer
        self._kernels("adapter_backward", layer, down, up, self._scale, *forward, *backward)
        return [down[: self._rank], up[:, : self._rank]] if self._spare else [down, up]

    def _follow_adapter(self) -> None:
        """Lays its matrices out anew if they have changed; torch counts each write."""
        down, up = self.trained
        if self._versions != (versions := (down._version, up._version)):
            if self._spare:
                down, up = pad(down, (0, 0, 0, self._spare)), pad(up, (0, self._spare))
            for way in self._ways:
                way.adapt(down, up, self._scale)
            self._versions = versions


class Norm:
    """A frozen RMSNorm, or a LayerNorm without its backward pass. Streams are in float32."""

    def __init__(self, kernels: Kernels, norm: Any, epsilon: float) -> None:
        self._kernels, self._epsilon = kernels, float(epsilon)
        self._gain = norm.weight.float()
        self._bias = norm.bias.float() if isinstance(norm, torch.nn.LayerNorm) else None

    def forward(self, stream: Tensor) -> Tensor:
        rows = self._kernels.empty(*stream.shape)
        self._kernels("norm", rows, stream, self._gain, self._bias, self._epsilon, *stream.shape)
        return rows

    def backward(self, gradient: Tensor, rounded: Tensor, to_rows: Tensor, stream: Tensor) -> None:
        """Adds to the stream's `gradient`, and copies the sum to `rounded`."""
        tensors = gradient, rounded, to_rows, stream, self._gain
        self._kernels("norm_backward", *tensors, self._epsilon, *stream.shape)
