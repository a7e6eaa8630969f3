"""Attention over tokens that lie in one row but belong to many sequences.

The language models are transformers' own. They call the function registered here, which hands
the work to the layout that was passed to their forward.
"""

import functools
import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from surfrl.errors import InputError
from surfrl.models.tokens import Ints

NAME = "surfrl"

# Keywords that pass through attention on their way to other parts, and do not concern it.
_BYSTANDERS = {"position_ids", "use_cache", "cache_position"}
# Those that would concern it, each with the value at which it does nothing.
_NEUTRAL = {"dropout": 0, "is_causal": True, "output_attentions": False}
_BLOCK = 128  # tokens along each side of a block of attention
_SPARE_TOKENS = 64  # the least room that a sequence's keys and values get to grow into


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    usable = device.type == "cuda" and dtype == torch.bfloat16
    return usable and importlib.util.find_spec("flash_attn") is not None


class Forest:
    """Prefix trees in depth-first order: token i sees token j exactly if j <= i < ends[j].

    Sequences that share nothing are the case of trees without branches.
    """

    def __init__(self, ends: Ints, device: torch.device) -> None:
        self.ends = torch.from_numpy(ends).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key = query.to(value.dtype), key.to(value.dtype)
        if not query.is_cuda:
            attend = self.dense if len(self.ends) <= 2 * _BLOCK else self.banded
            return attend(query, key, value, scale)
        if self._borders is not None and has_flash_attention(query.device, query.dtype):
            return self.flash(query, key, value, scale)
        return self.flex(query, key, value, scale)

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return scaled_dot_product_attention(
            query, key, value, self._mask, scale=scale, enable_gqa=True
        )

    def banded(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Each block of queries meets only the keys that one of them sees."""
        outputs = []
        for queries, (seen, mask) in zip(query.split(_BLOCK, 2), self._bands, strict=True):
            keys, values = key.index_select(2, seen), value.index_select(2, seen)
            outputs.append(
                scaled_dot_product_attention(
                    queries, keys, values, mask, scale=scale, enable_gqa=True
                )
            )
        return torch.cat(outputs, 2)

    def flex(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Skips the blocks in which no token sees another."""
        kernel = _compiled_flex() if query.is_cuda else _flex().flex_attention
        output: Tensor = kernel(
            query,
            key,
            value,
            block_mask=self._blocks,
            scale=scale,
            enable_gqa=True,
            # Below 128 queries it would pick its decoding kernel, which fails on this mask.
            kernel_options={"BACKEND": "TRITON"},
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
        index = torch.arange(len(self.ends), device=self.ends.device)
        return (index <= index[:, None]) & (index[:, None] < self.ends)

    @functools.cached_property
    def _bands(self) -> list[tuple[Tensor, Tensor]]:
        """For each block of queries: the keys that they need, and their mask."""
        index, bands = torch.arange(len(self.ends), device=self.ends.device), []
        for queries in index[:, None].split(_BLOCK):
            seen = index[(index <= queries[-1]) & (self.ends > queries[0])]
            bands.append((seen, (seen <= queries) & (queries < self.ends[seen])))
        return bands

    @functools.cached_property
    def _blocks(self) -> Any:
        """Made block by block, since torch's own function goes through a mask of T × T."""
        length = len(self.ends)
        ends = torch.nn.functional.pad(self.ends, (0, -length % _BLOCK))  # kernels read all of it

        def sees(_batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (j <= i) & (i < ends[j])

        least, most = ends.view(-1, _BLOCK).aminmax(dim=1)  # for each block of keys
        keys = torch.arange(len(least), device=ends.device)
        queries = keys[:, None]
        some = (keys <= queries) & (most > queries * _BLOCK)
        every = (keys < queries) & (least >= (queries + 1) * _BLOCK)
        return _flex().BlockMask.from_kv_blocks(
            *_listed(some & ~every),
            *_listed(every),
            BLOCK_SIZE=_BLOCK,
            mask_mod=sees,
            seq_lengths=(length, length),
        )

    @functools.cached_property
    def _borders(self) -> tuple[Tensor, int] | None:
        """Where the sequences start and the longest's length, or None if a tree has branches."""
        if bool((self.ends.diff() < 0).any()):
            return None
        borders = torch.nn.functional.pad(self.ends.unique(), (1, 0)).int()
        return borders, int(borders.diff().max())


class Memory:
    """Keys and values with room to grow. What is filled never changes, so sequences share it."""

    def __init__(self, filled: int) -> None:
        self.filled, self.capacity = filled, filled + max(_SPARE_TOKENS, filled // 8)
        # One [2, 1, kv heads, capacity, head size] for each layer. The CPU kernels keep their own.
        self.tensors: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors)


@dataclass(frozen=True)
class Past:
    """The keys and values of a sequence: the first `length` in a memory."""

    memory: Memory
    length: int

    def grown(self, tokens: int) -> "Past":
        """Room for more tokens: in place if it is free, and otherwise in a new memory."""
        length = self.length + tokens
        if self.memory.filled == self.length and length <= self.memory.capacity:
            self.memory.filled = length
            return Past(self.memory, length)
        return Past(Memory(length), length)


class Continuations:
    """New tokens of several sequences, each after the keys and values that it already has."""

    def __init__(self, pasts: list[Past | None], lengths: list[int]) -> None:
        self.pasts, self.lengths = pasts, lengths
        self._masks: dict[int, Tensor] = {}
        self.presents = [
            past.grown(length) if past else Past(Memory(length), length)
            for past, length in zip(pasts, lengths, strict=True)
        ]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        outputs = []
        pieces = (each.to(value.dtype).split(self.lengths, 2) for each in (query, key, value))
        for index, (queries, *fresh) in enumerate(zip(*pieces, strict=True)):
            keys, values = self._remember(index, layer, torch.stack(fresh))
            new, total = queries.shape[2], keys.shape[2]
            if layer == 0 and 1 < new < total:
                seen = queries.new_ones(new, total, dtype=torch.bool)
                self._masks[index] = seen.tril(total - new)
            output = scaled_dot_product_attention(
                queries,
                keys,
                values,
                self._masks.get(index),
                is_causal=new == total,
                scale=scale,
                enable_gqa=True,
            )
            outputs.append(output)
        return torch.cat(outputs, 2)

    def _remember(self, index: int, layer: int, fresh: Tensor) -> Tensor:
        """Adds a sequence's new keys and values, and gives all of them."""
        past, present = self.pasts[index], self.presents[index]
        memory, start = present.memory, past.length if past else 0
        if layer == len(memory.tensors):  # a new memory
            room = fresh.new_empty(*fresh.shape[:3], memory.capacity, fresh.shape[4])
            memory.tensors.append(room)
            if past:
                room[:, :, :, :start] = past.memory.tensors[layer][:, :, :, :start]
        memory.tensors[layer][:, :, :, start : present.length] = fresh
        return memory.tensors[layer][:, :, :, : present.length]


# Each has `attend`, which takes and gives [1, heads, T, head size].
Layout = Forest | Continuations


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a mask of blocks: how many are set, and the columns with those first."""
    marks = blocks.int()[None, None]
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()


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
    **options: Any,
) -> tuple[Tensor, None]:
    for name, given in (options | {"attention_mask": attention_mask}).items():
        idle = given is None or (name in _NEUTRAL and given == _NEUTRAL[name])
        if not idle and name not in _BYSTANDERS:
            raise InputError(
                f"This model's attention uses `{name}`, which the packed path does not implement. "
                "Give it a model.family whose `packed` is false."
            )
    return layout.attend(module.layer_idx, query, key, value, scaling).transpose(1, 2), None


def keep_out_of_graphs() -> None:
    """A compiled layer then calls attention as it is, and is not compiled anew for each layout."""
    AttentionInterface.register(NAME, torch.compiler.disable(_attend))


AttentionInterface.register(NAME, _attend)
