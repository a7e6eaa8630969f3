"""A Llama decoder with adapters, its backward pass written out.

Under autograd, a small model on a CPU spends more time on passes over memory than on its products.
Here they are few and in place. The stream between the layers stays in float32.
"""

from typing import Any, NamedTuple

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


class _Place(NamedTuple):
    """Where a pass's tokens are, and so whom they see."""

    key_turns: Tensor  # [T, head size / 2], complex
    query_turns: Tensor  # [T, 1, head size / 2], times the scale of the scores
    attention: Bands | Layout


class Llama:
    """It copies the decoder's frozen weights, a second time if it `learns`, and follows the
    adapters as they change."""

    @torch.no_grad()
    def __init__(self, decoder: Any, learns: bool) -> None:
        self._decoder, self._scale = decoder, decoder.layers[0].self_attn.scaling
        self._blocks = [
            _Block(branch, decoder.config.rms_norm_eps, decoder.embed_tokens.weight.dtype)
            for layer in decoder.layers
            for branch in (
                _Attention(layer.self_attn, layer.input_layernorm.weight, learns),
                _Mlp(layer.mlp, layer.post_attention_layernorm.weight, learns),
            )
        ]
        self._trained = [tensor for block in self._blocks for tensor in block.branch.trained]

    def __call__(self, embeddings: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """The last hidden states [T, hidden] in float32, for positions [1, T]."""
        stream = embeddings.float()
        cos, sin = (each[0].chunk(2, 1)[0] for each in self._decoder.rotary_emb(stream, positions))
        turns = torch.complex(cos, sin)
        attention = Bands(layout) if isinstance(layout, Forest) else layout
        place = _Place(turns, self._scale * turns[:, None], attention)
        with torch.autocast("cpu", enabled=False):
            if torch.is_grad_enabled():
                stream = _Stack.apply(stream, self._blocks, place, *self._trained)  # type: ignore[no-untyped-call]
            else:
                for block in self._blocks:
                    stream, _ = block.forward(stream, place)
        hidden: Tensor = self._decoder.norm(stream)
        return hidden


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, blocks: list["_Block"], place: _Place, *trained: Tensor
    ) -> Tensor:
        ctx.passed, ctx.place = [], place
        for block in blocks:
            stream, kept = block.forward(stream, place)
            ctx.passed.append((block, kept))
        return stream

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.clone()
        to_trained: list[Tensor] = []
        while ctx.passed:
            block, kept = ctx.passed.pop()
            to_trained[:0] = block.backward(gradient, ctx.place, kept)
        return gradient, None, None, *to_trained


class _Block:
    """Half a layer: it adds a branch's output to the stream, of which the branch reads the RMSNorm.

    The norm's gain is in the branch's first products.
    """

    def __init__(self, branch: "_Attention | _Mlp", epsilon: float, dtype: torch.dtype) -> None:
        self.branch, self._epsilon, self._dtype = branch, epsilon, dtype

    def forward(self, stream: Tensor, place: _Place) -> tuple[Tensor, Any]:
        """[T, hidden], and what `backward` needs."""
        lengths = torch.linalg.vector_norm(stream, dim=1, keepdim=True)
        factors = lengths.square_().div_(stream.shape[1]).add_(self._epsilon).rsqrt_()
        normal = stream * factors
        added, kept = self.branch.forward(normal.to(self._dtype), place)
        return added.float().add_(stream), (normal, factors, kept)

    def backward(self, gradient: Tensor, place: _Place, kept: Any) -> list[Tensor]:
        """Turns the output's gradient into the input's, in place, and gives the adapters'."""
        normal, factors, own = kept
        to_normal, to_trained = self.branch.backward(gradient.to(self._dtype), place, own)
        to_normal = to_normal.float()
        along = torch.linalg.vecdot(to_normal, normal)[:, None]
        gradient.addcmul_(to_normal.addcmul_(normal, along, value=-1 / normal.shape[1]), factors)
        return to_trained


class _Mlp:
    def __init__(self, mlp: Any, gain: Tensor, learns: bool) -> None:
        self._gate = Projection([mlp.gate_proj], learns, gain)
        self._up = Projection([mlp.up_proj], learns, gain)
        self._down = Projection([mlp.down_proj], learns)
        self.trained = self._gate.trained + self._up.trained + self._down.trained

    def forward(self, rows: Tensor, place: _Place) -> tuple[Tensor, Any]:
        gate, in_gate = self._gate.forward(rows)
        opened = torch.nn.functional.silu(gate)
        up, in_up = self._up.forward(rows)
        outputs, in_down = self._down.forward(opened * up)
        return outputs, (gate, opened, up, in_gate, in_up, in_down)

    def backward(self, gradient: Tensor, place: _Place, kept: Any) -> tuple[Tensor, list[Tensor]]:
        gate, opened, up, in_gate, in_up, in_down = kept
        to_product, of_down = self._down.backward(gradient, in_down)
        through_up, of_up = self._up.backward(opened.mul_(to_product), in_up)
        torch.ops.aten.silu_backward.grad_input(up.mul_(to_product), gate, grad_input=up)
        through_gate, of_gate = self._gate.backward(up, in_gate)
        return through_gate.add_(through_up), of_gate + of_up + of_down


class _Attention:
    def __init__(self, attention: Any, gain: Tensor, learns: bool) -> None:
        self._layer, self._size = attention.layer_idx, attention.head_dim
        self._heads = attention.config.num_key_value_heads
        layers = attention.q_proj, attention.k_proj, attention.v_proj
        self._widths = [layer.out_features for layer in layers]
        # The two numbers that a position turns together become neighbours: one complex number.
        order, turned = torch.arange(sum(self._widths)), sum(self._widths[:2])
        order[:turned] = torch.arange(turned).view(-1, 2, self._size // 2).mT.flatten()
        self._qkv = Projection(layers, learns, gain, order)
        self._out = Projection([attention.o_proj], learns)
        self.trained = self._qkv.trained + self._out.trained

    def forward(self, rows: Tensor, place: _Place) -> tuple[Tensor, Any]:
        fused, in_qkv = self._qkv.forward(rows)
        query, key, value = self._by_head(fused)
        query, key = (torch.empty(each.shape).copy_(each) for each in (query, key))
        _turn(query, place.query_turns)
        _turn(key, place.key_turns)
        if isinstance(place.attention, Bands):
            mixed, attended = place.attention.forward(query, key, value.contiguous())
        else:
            query, attended = query.transpose(1, 2).flatten(0, 1), None
            mixed = place.attention.attend(self._layer, query[None], key[None], value[None], 1.0)
            mixed = mixed[0].transpose(0, 1)
        outputs, in_out = self._out.forward(mixed.flatten(1))
        return outputs, (in_qkv, attended, in_out)

    def backward(self, gradient: Tensor, place: _Place, kept: Any) -> tuple[Tensor, list[Tensor]]:
        assert isinstance(place.attention, Bands)
        in_qkv, attended, in_out = kept
        to_mixed, of_out = self._out.backward(gradient, in_out)
        parts = place.attention.backward(to_mixed, attended)
        _turn(parts[0], place.query_turns.conj())
        _turn(parts[1], place.key_turns.conj())
        to_fused = gradient.new_empty(len(gradient), sum(self._widths))
        for view, part in zip(self._by_head(to_fused), parts, strict=True):
            view.copy_(part)
        to_rows, of_qkv = self._qkv.backward(to_fused, in_qkv)
        return to_rows, of_qkv + of_out

    def _by_head(self, fused: Tensor) -> list[Tensor]:
        """Views of the queries, keys and values, in the shapes that `Bands` takes."""
        query, key, value = (
            each.view(len(fused), self._heads, -1, self._size).transpose(0, 1)
            for each in fused.split(self._widths, 1)
        )
        return [query, key[:, :, 0], value[:, :, 0]]


def _turn(pairs: Tensor, turns: Tensor) -> None:
    torch.view_as_complex(pairs.unflatten(-1, (-1, 2))).mul_(turns)
