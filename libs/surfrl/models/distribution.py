"""The distribution over the next token: the one that is sampled from, and the one trained."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from surfrl.models.grammar import Allowed
from surfrl.models.tokens import Ints

_ROWS_AT_ONCE = 256  # bounds the logits in memory, forward and backward


def next_logprobs(
    hidden: Tensor, head: Tensor, temperatures: Sequence[float], masks: Sequence[Allowed]
) -> tuple[Tensor, Ints]:
    """Log-probabilities [N, C] for states [N, H] and an output layer [V, H], and the C token ids.

    Where grammars allow few tokens, only those get logits.
    """
    size, columns = len(head), np.arange(len(head))
    limited = [mask for mask in masks if mask is not None]
    if len(limited) == len(masks) and max(map(len, limited)) < size // 4:
        columns = np.unique(np.concatenate(limited))
        head = head[torch.from_numpy(columns).to(head.device)]
    logits = (hidden.to(head.dtype) @ head.T).float()
    logits = logits / torch.tensor(temperatures, device=logits.device)[:, None]
    if limited:
        forbidden = np.zeros(logits.shape, bool)
        for row, mask in enumerate(masks):
            if mask is not None:
                forbidden[row] = True
                forbidden[row, mask if len(columns) == size else columns.searchsorted(mask)] = False
        logits = logits.masked_fill(torch.from_numpy(forbidden).to(logits.device), -torch.inf)
    return logits.log_softmax(-1), columns


def chosen_logprobs(
    hidden: Tensor,
    head: Tensor,
    temperatures: Sequence[float],
    masks: Sequence[Allowed],
    chosen: Sequence[int],
) -> Tensor:
    """The log-probabilities [N] of the chosen ids, without ever holding all N rows of logits."""

    def rows(states: Tensor, weight: Tensor, span: slice) -> Tensor:
        logprobs, columns = next_logprobs(states, weight, temperatures[span], masks[span])
        places = torch.from_numpy(columns.searchsorted(np.asarray(chosen[span])))
        return logprobs.gather(1, places.to(logprobs.device)[:, None])[:, 0]

    if len(hidden) <= _ROWS_AT_ONCE:
        return rows(hidden, head, slice(None))
    spans = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(hidden), _ROWS_AT_ONCE)]
    return torch.cat(
        [checkpoint(rows, hidden[span], head, span, use_reentrant=False) for span in spans]
    )
