"""A Llama decoder with adapters, its backward pass written out.

Under autograd, a small model on a CPU spends more time on passes over memory than on its products.
Here they are few and in place. The stream between the layers stays in float32.
"""

from typing import Any

import torch
from torch import Tensor

from surfrl.models.attention import Forest, Layout
from surfrl.models.cpu.bands import Bands
from surfrl.models.cpu.products import Projection


def is_llama(decoder: Any) -> bool:
    if type(decoder).__name__ != "LlamaModel":
        return False
    config = decoder.config
    return config.hidden_act == "silu" and not (config.attention_bias or config.mlp_bias)


class Llama:
    """It copies the decoder's frozen weights, and follows its adapters."""

    @torch.no_grad()
    def __init__(self, decoder: Any, learns: bool) -> None:
        self._decoder = decoder
        self._layers = [_Layer(layer, decoder.config, learns) for layer in decoder.layers]
        self._trained = [tensor for layer in self._layers for tensor in layer.trained]

    def __call__(self, embeddings: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """The last hidden states [T, hidden] in float32, for positions [1, T]."""
        with torch.autocast("cpu", enabled=False):
            stream = embeddings.float()
            cos, sin = (
                each[0].chunk(2, -1)[0] for each in self._decoder.rotary_emb(stream, positions)
            )
            turns = torch.complex(cos, sin)
            attention = Bands(layout) if isinstance(layout, Forest) else layout
            if torch.is_grad_enabled():
                stream = _Stack.apply(stream, self._layers, turns, attention, *self._trained)  # type: ignore[no-untyped-call]
            else:
                for layer in self._layers:
                    stream, _ = layer.forward(stream, turns, attention)
            hidden: Tensor = self._decoder.norm(stream)
        return hidden


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        layers: list["_Layer"],
        turns: Tensor,
        bands: Bands,
        *trained: Tensor,
    ) -> Tensor:
        ctx.passed, ctx.turns, ctx.bands = [], turns, bands
        for layer in layers:
            stream, kept = layer.forward(stream, turns, bands)
            ctx.passed.append((layer, kept))
        return stream

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient, back = gradient.clone(), ctx.turns.conj_physical()
        to_trained: list[Tensor] = []
        while ctx.passed:
            layer, kept = ctx.passed.pop()
            to_trained[:0] = layer.backward(gradient, back, ctx.bands, kept)
        return gradient, None, None, None, *to_trained


class _Layer:
    def __init__(self, layer: Any, config: Any, learns: bool) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._index, self._scale, self._epsilon = (
            attention.layer_idx,
            attention.scaling,
            config.rms_norm_eps,
        )
        self._heads, self._size = config.num_key_value_heads, attention.head_dim
        self._group, self._dtype = attention.num_key_value_groups, mlp.up_proj.weight.dtype
        self._widths = [self._heads * self._size * count for count in (self._group, 1, 1)]
        # The two numbers that a position turns together become neighbours: one complex number.
        turned, values = torch.arange(sum(self._widths)).split(
            [sum(self._widths[:2]), self._widths[2]]
        )
        order = torch.cat([turned.view(-1, 2, self._size // 2).mT.flatten(), values])
        self._qkv = Projection(
            [attention.q_proj, attention.k_proj, attention.v_proj],
            learns,
            layer.input_layernorm.weight,
            order,
        )
        self._out = Projection([attention.o_proj], learns)
        self._widen = Projection(
            [mlp.gate_proj, mlp.up_proj], learns, layer.post_attention_layernorm.weight
        )
        self._narrow = Projection([mlp.down_proj], learns)
        self.trained = [
            t for each in (self._qkv, self._out, self._widen, self._narrow) for t in each.trained
        ]

    def forward(
        self, stream: Tensor, turns: Tensor, attention: Bands | Layout
    ) -> tuple[Tensor, Any]:
        normal, first_norm = self._normalise(stream)
        fused, qkv = self._qkv.forward(normal)
        mixed, attended = self._attend(fused, turns, attention)
        added, out = self._out.forward(mixed)
        stream = added.float().add_(stream)
        normal, second_norm = self._normalise(stream)
        wide, widen = self._widen.forward(normal)
        gate, up = wide.chunk(2, 1)
        opened = torch.nn.functional.silu(gate)
        added, narrow = self._narrow.forward(opened * up)
        kept = first_norm, qkv, attended, out, second_norm, widen, gate, up, opened, narrow
        return added.float().add_(stream), kept

    def backward(self, gradient: Tensor, back: Tensor, bands: Bands, kept: Any) -> list[Tensor]:
        """Turns the output's gradient into the input's, in place, and gives those of `trained`."""
        first_norm, qkv, attended, out, second_norm, widen, gate, up, opened, narrow = kept
        to_gated, of_narrow = self._narrow.backward(gradient.to(self._dtype), narrow)
        to_wide = to_gated.new_empty(len(gate), 2 * gate.shape[1])
        to_gate, to_up = to_wide.chunk(2, 1)
        torch.mul(to_gated, opened, out=to_up)
        torch.ops.aten.silu_backward.grad_input(to_gated.mul_(up), gate, grad_input=to_gate)
        to_normal, of_widen = self._widen.backward(to_wide, widen)
        _add_through_norm(gradient, to_normal, *second_norm)
        to_mixed, of_out = self._out.backward(gradient.to(self._dtype), out)
        to_query, to_key, to_value = bands.backward(to_mixed, attended)
        _turn(to_query, self._scale * back[:, None])
        _turn(to_key, back)
        to_fused = to_mixed.new_empty(len(gate), sum(self._widths))
        for place, own in zip(self._by_head(to_fused), (to_query, to_key, to_value), strict=True):
            place.copy_(own)
        to_normal, of_qkv = self._qkv.backward(to_fused, qkv)
        _add_through_norm(gradient, to_normal, *first_norm)
        return [*of_qkv, *of_out, *of_widen, *of_narrow]

    def _normalise(self, stream: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """RMSNorm, but for its gain, which is in the projection that follows."""
        lengths = torch.linalg.vector_norm(stream, dim=1, keepdim=True)
        factors = lengths.square_().div_(stream.shape[1]).add_(self._epsilon).rsqrt_()
        normal = stream * factors
        return normal.to(self._dtype), (normal, factors)

    def _attend(
        self, fused: Tensor, turns: Tensor, attention: Bands | Layout
    ) -> tuple[Tensor, Any]:
        query, key, value = self._by_head(fused)
        query, key = (
            each.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            for each in (query, key)
        )
        _turn(query, self._scale * turns[:, None])
        _turn(key, turns)
        if isinstance(attention, Bands):
            mixed, kept = attention.forward(query, key, value.contiguous())
            return mixed.flatten(1), kept
        query = query.transpose(1, 2).flatten(0, 1)
        mixed = attention.attend(self._index, query[None], key[None], value[None], 1.0)
        return mixed[0].transpose(0, 1).flatten(1), None

    def _by_head(self, fused: Tensor) -> list[Tensor]:
        """Views of the queries, keys and values, in the shapes that `Bands` takes."""
        query, key, value = (
            each.view(len(fused), self._heads, -1, self._size).transpose(0, 1)
            for each in fused.split(self._widths, 1)
        )
        return [query, key[:, :, 0], value[:, :, 0]]


def _turn(pairs: Tensor, turns: Tensor) -> None:
    torch.view_as_complex(pairs.unflatten(-1, (-1, 2))).mul_(turns)


def _add_through_norm(gradient: Tensor, to_normal: Tensor, normal: Tensor, factors: Tensor) -> None:
    to_normal = to_normal.float()
    along = torch.linalg.vecdot(to_normal, normal)[:, None]
    gradient.addcmul_(to_normal.addcmul_(normal, along, value=-1 / normal.shape[1]), factors)
