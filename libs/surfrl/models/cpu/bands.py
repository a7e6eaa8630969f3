"""Attention within prefix trees as plain products, forward and backward.

On a CPU, the backward pass of torch's fused kernel takes several times as long in bfloat16.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from surfrl.models.attention import Forest

_HEIGHT = 96  # queries; fewer meet fewer keys that they do not see, but take more calls
_KEPT_KEYS = 512  # a band with more computes its weights again, so that memory stays linear
_KEYS_STEP = 16  # oneDNN compiles a kernel for each new shape, so the bands get few shapes


class Bands:
    """Queries are [kv heads, T, group, head size], keys and values [kv heads, T, head size].

    Queries and keys are in float32, as are their scores and all three gradients.
    """

    def __init__(self, forest: Forest) -> None:
        self._bands = []
        for rows, seen, sees in forest.bands(_HEIGHT):
            spare = (0, -len(seen) % _KEYS_STEP)
            mask = torch.where(pad(sees, spare), 0.0, -torch.inf)
            self._bands.append((rows, pad(seen, spare), mask[:, None]))

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Any]:
        """[T, kv heads, group, head size], and what `backward` needs. The queries come scaled."""
        heads, length, group, size = query.shape
        output, kept = value.new_empty(length, heads, group, size), []
        for rows, seen, mask in self._bands:
            weights = _weights(query[:, rows], key.index_select(1, seen), mask).to(value.dtype)
            mixed = torch.bmm(weights, value.index_select(1, seen))
            output[rows] = mixed.view(heads, -1, group, size).transpose(0, 1)
            kept.append(weights if len(seen) <= _KEPT_KEYS else None)
        return output, (query, key, value, kept)

    def backward(self, gradient: Tensor, kept: Any) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, all_weights = kept
        heads, length, group, size = query.shape
        gradient = gradient.view(length, heads, group, size).transpose(0, 1)
        both = torch.cat([key.to(value.dtype), value])
        to_query, to_both = torch.empty_like(query), key.new_zeros(both.shape)
        for (rows, seen, mask), weights in zip(self._bands, all_weights, strict=True):
            if weights is None:
                weights = _weights(query[:, rows], key.index_select(1, seen), mask).to(value.dtype)
            keys, values = both.index_select(1, seen).chunk(2)
            queries = query[:, rows].flatten(1, 2).to(value.dtype)
            to_mixed = gradient[:, rows].reshape(heads, -1, size)
            to_weights = torch.bmm(to_mixed, values.mT)
            to_scores = torch._softmax_backward_data(to_weights, weights, -1, value.dtype)
            to_query[:, rows] = torch.bmm(to_scores, keys).view(heads, -1, group, size)
            to_seen = torch.cat([torch.bmm(to_scores.mT, queries), torch.bmm(weights.mT, to_mixed)])
            to_both.index_add_(1, seen, to_seen.float())
        return to_query, to_both[:heads], to_both[heads:]


def _weights(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """[kv heads, queries × group, keys]"""
    scores = torch.bmm(queries.flatten(1, 2), keys.mT)
    scores.view(*queries.shape[:3], -1).add_(mask)
    return scores.softmax(-1)
