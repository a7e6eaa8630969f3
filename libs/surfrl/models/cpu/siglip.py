"""SmolVLM's frozen vision encoder on the kernels."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from surfrl.models.cpu.attention import Attention, Heads, within_pictures
from surfrl.models.cpu.kernels import UNIT, Kernels
from surfrl.models.cpu.products import Linear, Norm


def is_siglip(module: Any) -> bool:
    if type(module).__name__ not in ("Idefics3Encoder", "SmolVLMEncoder"):
        return False
    config = module.config
    widths = config.hidden_size / config.num_attention_heads, config.intermediate_size
    return config.hidden_act == "gelu_pytorch_tanh" and not any(width % UNIT for width in widths)


class Siglip:
    """It takes the place of the encoder's forward."""

    def __init__(self, kernels: Kernels, encoder: Any) -> None:
        self._kernels, first = kernels, encoder.layers[0].self_attn
        self._heads = Heads(first.num_heads, 1, first.head_dim, first.scale)
        self._layers = [_Layer(kernels, layer) for layer in encoder.layers]

    def __call__(self, inputs_embeds: Tensor, attention_mask: Tensor | None = None) -> Any:
        assert attention_mask is None or attention_mask.all(), "no picture is padded"
        attention = within_pictures(self._kernels, self._heads, *inputs_embeds.shape[:2])
        stream = inputs_embeds.flatten(0, 1).float().contiguous()
        for layer in self._layers:
            stream = layer.forward(stream, attention)
        hidden: Any = stream.to(inputs_embeds.dtype).view(inputs_embeds.shape)
        return BaseModelOutput(last_hidden_state=hidden)


class _Layer:
    def __init__(self, kernels: Kernels, layer: Any) -> None:
        own, mlp, norms = layer.self_attn, layer.mlp, (layer.layer_norm1, layer.layer_norm2)
        self._norms = [Norm(kernels, norm, norm.eps) for norm in norms]
        linear = own.q_proj, own.k_proj, own.v_proj, own.out_proj, mlp.fc1, mlp.fc2
        *self._qkv, self._out, self._up, self._down = (Linear(kernels, each) for each in linear)

    def forward(self, stream: Tensor, attention: Attention) -> Tensor:
        rows, fused = self._norms[0].forward(stream), torch.empty(len(stream), 3 * stream.shape[1])
        for layer, part in zip(self._qkv, fused.chunk(3, 1), strict=True):
            layer.forward(rows, part)
        stream, _ = self._out.forward(attention.forward(fused), plus=stream)
        inner, _ = self._up.forward(self._norms[1].forward(stream), gelu=True)
        return self._down.forward(inner, plus=stream)[0]
