"""Whom the tokens of a pass see, in the terms of the attention kernel."""

import ctypes
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from surfrl.models.attention import Forest, Layout, Past
from surfrl.models.cpu.kernels import Kernels


class Heads(NamedTuple):
    keys: int
    group: int  # heads of queries for each of those
    size: int
    scale: float


class _Pass(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("count", "heads", "group", "size", "sequence_count")),
        *((name, ctypes.c_void_p) for name in ("sequences", "ends", "turns")),
        ("scale", ctypes.c_float),
    )


class Attention:
    """`fused` is [T, queries and keys and values] in float32. attention.c tells the rest."""

    def __init__(
        self,
        kernels: Kernels,
        heads: Heads,
        sequences: list[list[int]],
        ends: Tensor | None = None,
        turns: Tensor | None = None,
    ) -> None:
        self._kernels, self._count = kernels, sequences[-1][1]
        self._width = heads.keys * heads.group * heads.size
        self._held = torch.tensor(sequences), ends, turns
        addresses = (None if each is None else each.data_ptr() for each in self._held)
        self._pass = _Pass(self._count, *heads[:3], len(sequences), *addresses, heads.scale)

    def forward(self, fused: Tensor, layer: int = 0) -> Tensor:
        """[T, queries]. It applies the rotary embedding to `fused`, in place."""
        mixed = self._kernels.empty(self._count, self._width)
        self._kernels("attend", self._pass, fused, mixed, layer)
        return mixed

    def backward(self, to_mixed: Tensor, fused: Tensor) -> Tensor:
        to_fused = self._kernels.empty(*fused.shape)
        self._kernels("attend_backward", self._pass, fused, to_mixed, to_fused)
        return to_fused


def within_pictures(kernels: Kernels, heads: Heads, pictures: int, patches: int) -> Attention:
    return Attention(kernels, heads, [_whole(n * patches, patches) for n in range(pictures)])


def causal(kernels: Kernels, heads: Heads, layers: int, layout: Layout, turns: Tensor) -> Attention:
    if isinstance(layout, Forest):
        return Attention(kernels, heads, [_whole(0, len(layout.ends))], layout.ends.long(), turns)
    sequences, ends = [], list(itertools.accumulate(layout.lengths))
    for end, length, past, present in zip(
        ends, layout.lengths, layout.pasts, layout.presents, strict=True
    ):
        if not present.memory.tensors:
            shape = layers, present.memory.capacity, 2 * heads.keys * heads.size
            present.memory.tensors.append(torch.empty(shape))
        before = present.length - length
        sequences.append([end - length, end, before, *_place(past), *_place(present)])
    own_ends = torch.tensor(ends).repeat_interleave(torch.tensor(layout.lengths))
    return Attention(kernels, heads, sequences, own_ends, turns)


def _whole(start: int, length: int) -> list[int]:
    return [start, start + length, 0, *_place(None), *_place(None)]


def _place(past: Past | None) -> tuple[int, int]:
    return (past.memory.tensors[0].data_ptr(), past.memory.capacity) if past else (0, 0)
