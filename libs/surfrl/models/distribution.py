"""The distribution over the next token: the one that is sampled from, and the one trained."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from surfrl.models.grammar import Allowed
from surfrl.models.tokens import Ints

_ROWS_AT_ONCE = 256  # bounds the logits in memory, forward and backward


class Scores(NamedTuple):
    """Two tensors of shape [N], for N chosen tokens."""

    logprobs: Tensor
    entropies: Tensor  # of the distribution that each was chosen from, in nats


def next_logprobs(
    outputs: Tensor, head: Tensor | None, temperatures: Sequence[float], masks: Sequence[Allowed]
) -> tuple[Tensor, Ints]:
    """Log-probabilities [N, C] for states [N, H] and an output layer [V, H], and the C token ids.

    Where grammars allow few tokens, only those get logits. Without `head`, the outputs are logits.
    """
    size = outputs.shape[1] if head is None else len(head)
    columns = np.arange(size)
    limited = [mask for mask in masks if mask is not None]
    if head is None:
        logits = outputs.float()
    elif all(_few(mask, head) for mask in masks):
        columns = np.unique(np.concatenate(limited))
        # In bfloat16 a logit would move in steps of up to 0.125.
        with torch.autocast(head.device.type, enabled=False):
            logits = outputs.float() @ head[torch.from_numpy(columns).to(head.device)].float().T
    else:
        logits = (outputs.to(head.dtype) @ head.T).float()
    logits = logits / torch.tensor(temperatures, device=logits.device)[:, None]
    if limited:
        forbidden = np.zeros(logits.shape, bool)
        for row, mask in enumerate(masks):
            if mask is not None:
                forbidden[row] = True
                forbidden[row, mask if len(columns) == size else columns.searchsorted(mask)] = False
        logits = logits.masked_fill(torch.from_numpy(forbidden).to(logits.device), -torch.inf)
    return logits.log_softmax(-1), columns


def score_chosen(
    outputs: Tensor,
    head: Tensor | None,
    temperatures: Sequence[float],
    masks: Sequence[Allowed],
    chosen: Sequence[int],
    train_entropy: bool = False,  # whether the entropies carry a gradient
) -> Scores:
    """Scores the chosen ids, without ever holding all N rows of logits."""

    def rows(states: Tensor, weight: Tensor | None, own: list[int]) -> tuple[Tensor, Tensor]:
        logprobs, columns = next_logprobs(
            states, weight, [temperatures[n] for n in own], [masks[n] for n in own]
        )
        places = torch.from_numpy(columns.searchsorted([chosen[n] for n in own]))
        picked = logprobs.gather(1, places.to(logprobs.device)[:, None])[:, 0]
        return picked, _entropies(logprobs if train_entropy else logprobs.detach())

    # Rows with few options go apart, so that they get no logits for the whole vocabulary.
    kinds = [[n for n, m in enumerate(masks) if _few(m, head) == few] for few in (True, False)]
    spans = [own[n : n + _ROWS_AT_ONCE] for own in kinds for n in range(0, len(own), _ROWS_AT_ONCE)]
    if len(outputs) > _ROWS_AT_ONCE:
        parts = [checkpoint(rows, outputs[own], head, own, use_reentrant=False) for own in spans]
    else:
        parts = [rows(outputs[own], head, own) for own in spans]
    places = np.argsort(kinds[0] + kinds[1])
    return Scores(*(torch.cat(each)[places] for each in zip(*parts, strict=True)))


def likeliest(logprobs: NDArray[np.float32], top_k: int, top_p: float) -> Ints:
    """The places, in rising order, of the `top_k` likeliest entries, and of those the fewest that
    hold `top_p` of their probability."""
    count = min(top_k, int(np.isfinite(logprobs).sum()))
    best = np.argpartition(-logprobs, count - 1)[:count]
    best = best[np.argsort(-logprobs[best], kind="stable")]
    if top_p < 1:
        cumulative = np.exp(logprobs[best].astype(np.float64)).cumsum()
        best = best[: cumulative.searchsorted(top_p * cumulative[-1]) + 1]
    return np.sort(best)


def _few(mask: Allowed, head: Tensor | None) -> bool:
    return mask is not None and head is not None and len(mask) < len(head) // 4


def _entropies(logprobs: Tensor) -> Tensor:
    """[N] for [N, C]. A forbidden token adds 0, where 0 × ∞ would give NaN."""
    return -(logprobs.exp() * logprobs.masked_fill(logprobs.isinf(), 0)).sum(-1)
