"""A Llama decoder with adapters on the kernels, its backward pass written out.

The stream between the layers stays in float32, as does attention.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from surfrl.models.attention import Forest, Layout
from surfrl.models.cpu.attention import Attention, Heads, causal
from surfrl.models.cpu.kernels import UNIT, Kernels
from surfrl.models.cpu.products import Linear, Norm


def is_llama(decoder: Any) -> bool:
    if type(decoder).__name__ != "LlamaModel":
        return False
    config = decoder.config
    widths = config.hidden_size, config.intermediate_size, config.head_dim / 2
    return config.hidden_act == "silu" and not any(width % UNIT for width in widths)


class Llama:
    def __init__(self, kernels: Kernels, decoder: Any, learns: bool) -> None:
        self._kernels, self._decoder, config = kernels, decoder, decoder.config
        first = decoder.layers[0].self_attn
        self._heads = Heads(
            config.num_key_value_heads, first.num_key_value_groups, first.head_dim, first.scaling
        )
        self._blocks = [
            kind(kernels, layer, config.rms_norm_eps, learns)
            for layer in decoder.layers
            for kind in (_SelfAttention, _Mlp)
        ]
        self._trained = [t for block in self._blocks for each in block.layers for t in each.trained]

    def __call__(self, embeddings: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """The last hidden states [T, hidden] in float32, for positions [1, T]."""
        stream = embeddings.float().contiguous()
        halves = [each[0].chunk(2, 1)[0] for each in self._decoder.rotary_emb(stream, positions)]
        layers, turns = len(self._decoder.layers), torch.cat(halves, 1)
        attention = causal(self._kernels, self._heads, layers, layout, turns)
        if torch.is_grad_enabled():
            assert isinstance(layout, Forest)
            stream = _Stack.apply(stream, self._blocks, attention, *self._trained)  # type: ignore[no-untyped-call]
        else:
            for block in self._blocks:
                stream, _ = block.forward(stream, attention)
        hidden: Tensor = self._decoder.norm(stream)
        return hidden


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, blocks: list["_Block"], attention: Attention, *trained: Tensor
    ) -> Tensor:
        ctx.passed, ctx.attention = [], attention
        for block in blocks:
            after, kept = block.forward(stream, attention)
            ctx.passed.append((block, stream, kept))
            stream = after
        return stream

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        rounded, to_rows = gradient.to(ctx.passed[0][0].kernels.dtype), torch.empty_like(gradient)
        to_trained: list[Tensor] = []
        while ctx.passed:
            block, stream, kept = ctx.passed.pop()
            to_trained[:0] = block.backward(rounded, to_rows, ctx.attention, kept)
            block.norm.backward(gradient, rounded, to_rows, stream)
        return gradient, None, None, *to_trained


class _Block(ABC):
    """Half a layer. It reads the norm of the stream [T, hidden], and adds to the stream."""

    def __init__(self, kernels: Kernels, norm: Norm, layers: list[Any], learns: bool) -> None:
        self.kernels, self.norm = kernels, norm
        self.layers = [Linear(kernels, layer, learns) for layer in layers]

    @abstractmethod
    def forward(self, stream: Tensor, attention: Attention) -> tuple[Tensor, Any]:
        """The new stream, and what `backward` needs."""

    @abstractmethod
    def backward(
        self, gradient: Tensor, to_rows: Tensor, attention: Attention, kept: Any
    ) -> list[Tensor]:
        """Writes the norm's gradient to `to_rows`, and gives the adapters'."""


class _Mlp(_Block):
    def __init__(self, kernels: Kernels, layer: Any, epsilon: float, learns: bool) -> None:
        norm, mlp = Norm(kernels, layer.post_attention_layernorm, epsilon), layer.mlp
        super().__init__(kernels, norm, [mlp.gate_proj, mlp.up_proj, mlp.down_proj], learns)
        self._gate, self._up, self._down = self.layers

    def forward(self, stream: Tensor, attention: Attention) -> tuple[Tensor, Any]:
        rows = self.norm.forward(stream)
        (gate, in_gate), (up, in_up) = self._gate.forward(rows), self._up.forward(rows)
        product = torch.empty_like(up)
        self.kernels("gated", product, gate, up, *up.shape)
        stream, in_down = self._down.forward(product, plus=stream)
        return stream, (gate, up, in_gate, in_up, in_down)

    def backward(
        self, gradient: Tensor, to_rows: Tensor, attention: Attention, kept: Any
    ) -> list[Tensor]:
        gate, up, in_gate, in_up, in_down = kept
        to_product = torch.empty_like(up)
        of_down = self._down.backward(gradient, in_down, to_product)
        self.kernels("gated_backward", to_product, gate, up, *up.shape)
        of_gate = self._gate.backward(gate, in_gate, to_rows)
        return of_gate + self._up.backward(up, in_up, to_rows, add=True) + of_down


class _SelfAttention(_Block):
    def __init__(self, kernels: Kernels, layer: Any, epsilon: float, learns: bool) -> None:
        norm, own = Norm(kernels, layer.input_layernorm, epsilon), layer.self_attn
        super().__init__(kernels, norm, [own.q_proj, own.k_proj, own.v_proj, own.o_proj], learns)
        *self._qkv, self._out = self.layers
        self._index, self._widths = own.layer_idx, [each.width for each in self._qkv]

    def forward(self, stream: Tensor, attention: Attention) -> tuple[Tensor, Any]:
        rows, fused = self.norm.forward(stream), torch.empty(stream.shape[0], sum(self._widths))
        parts = zip(self._qkv, fused.split_with_sizes(self._widths, 1), strict=True)
        in_qkv = [layer.forward(rows, part)[1] for layer, part in parts]
        stream, in_out = self._out.forward(attention.forward(fused, self._index), plus=stream)
        return stream, (fused, in_qkv, in_out)

    def backward(
        self, gradient: Tensor, to_rows: Tensor, attention: Attention, kept: Any
    ) -> list[Tensor]:
        fused, in_qkv, in_out = kept
        to_mixed, of_qkv = self.kernels.empty(gradient.shape[0], self._widths[0]), []
        of_out = self._out.backward(gradient, in_out, to_mixed)
        parts = attention.backward(to_mixed, fused).split_with_sizes(self._widths, 1)
        for n, layer in enumerate(self._qkv):
            of_qkv += layer.backward(parts[n], in_qkv[n], to_rows, add=n > 0)
        return of_qkv + of_out
