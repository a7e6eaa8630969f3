"""Attention over tokens that lie in one row but belong to many sequences.

The language models are transformers' own. They call the function registered here, which hands
the work to the layout that was passed to their forward.
"""

import functools
import importlib.util
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from surfrl.models.tokens import Ints

NAME = "surfrl"

KeysValues = list[tuple[Tensor, Tensor]]  # for each layer, two of [1, kv heads, T, head size]


class Layout(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes and gives [1, heads, T, head size]."""
        ...


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    usable = device.type == "cuda" and dtype == torch.bfloat16
    return usable and importlib.util.find_spec("flash_attn") is not None


class Forest:
    """Prefix trees in depth-first order: token i sees token j exactly if j <= i < ends[j].

    Sequences that share nothing are the case of trees without branches.
    """

    def __init__(self, ends: Ints, device: torch.device) -> None:
        self._ends = torch.from_numpy(ends).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key = query.to(value.dtype), key.to(value.dtype)
        if not query.is_cuda:
            return self.dense(query, key, value, scale)
        if self._borders is not None and has_flash_attention(query.device, query.dtype):
            return self.flash(query, key, value, scale)
        return self.flex(query, key, value, scale)

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return scaled_dot_product_attention(
            query, key, value, self._mask, scale=scale, enable_gqa=True
        )

    def flex(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Skips the blocks in which no token sees another."""
        kernel = _compiled_flex() if query.is_cuda else _flex().flex_attention
        output: Tensor = kernel(
            query, key, value, block_mask=self._blocks, scale=scale, enable_gqa=True
        )
        return output

    def flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        from flash_attn import flash_attn_varlen_func

        assert self._borders is not None
        borders, longest = self._borders
        rows = (each[0].transpose(0, 1) for each in (query, key, value))
        output: Tensor = flash_attn_varlen_func(
            *rows, borders, borders, longest, longest, softmax_scale=scale, causal=True
        )
        return output.transpose(0, 1)[None]

    @functools.cached_property
    def _mask(self) -> Tensor:
        index = torch.arange(len(self._ends), device=self._ends.device)
        return (index <= index[:, None]) & (index[:, None] < self._ends)

    @functools.cached_property
    def _blocks(self) -> Any:
        length = len(self._ends)
        ends = torch.nn.functional.pad(self._ends, (0, -length % 128))  # kernels read whole blocks

        def sees(_batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (j <= i) & (i < ends[j])

        return _flex().create_block_mask(sees, None, None, length, length, device=ends.device)

    @functools.cached_property
    def _borders(self) -> tuple[Tensor, int] | None:
        """Where the sequences start and the longest's length, or None if a tree has branches."""
        if bool((self._ends.diff() < 0).any()):
            return None
        borders = torch.nn.functional.pad(self._ends.unique(), (1, 0)).int()
        return borders, int(borders.diff().max())


class Continuations:
    """New tokens of several sequences, each after the keys and values that it already has."""

    def __init__(self, pasts: list[KeysValues], lengths: list[int]) -> None:
        self._pasts, self._lengths = pasts, lengths
        self._masks: dict[int, Tensor] = {}
        self.presents: list[KeysValues] = [[] for _ in pasts]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        outputs = []
        pieces = (each.to(value.dtype).split(self._lengths, 2) for each in (query, key, value))
        for index, (q, k, v) in enumerate(zip(*pieces, strict=True)):
            past = self._pasts[index]
            # Even alone, cat copies, so that no cached piece keeps the whole batch in memory.
            k = torch.cat([past[layer][0], k] if past else [k], 2)
            v = torch.cat([past[layer][1], v] if past else [v], 2)
            self.presents[index].append((k, v))
            new, total = q.shape[2], k.shape[2]
            if layer == 0 and 1 < new < total:
                self._masks[index] = q.new_ones(new, total, dtype=torch.bool).tril(total - new)
            outputs.append(
                scaled_dot_product_attention(
                    q, k, v, self._masks.get(index), 0, new == total, scale=scale, enable_gqa=True
                )
            )
        return torch.cat(outputs, 2)


def _flex() -> Any:
    return importlib.import_module("torch.nn.attention.flex_attention")


@functools.cache
def _compiled_flex() -> Any:
    return torch.compile(_flex().flex_attention, dynamic=True)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    return layout.attend(module.layer_idx, query, key, value, scaling).transpose(1, 2), None


AttentionInterface.register(NAME, _attend)
