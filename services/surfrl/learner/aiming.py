"""Starts the adapters on what differs between screenshots.

The screenshots of one task are nearly alike, and so are their tokens: the shape in `count-sides`
is a hundredth of their variance. An adapter's random first matrix passes on mostly what they share,
and gradients take hundreds of steps to find the rest. Here that matrix is fitted, by ridge
regression, to give the main differences at image tokens and nothing at other tokens. The second
matrix is still zero, so the policy stays as it is.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from surfrl.config.schema import Config
from surfrl.errors import InputError
from surfrl.learner.batches import Item, micro_batches
from surfrl.learner.forward import Forward
from surfrl.models import weights
from surfrl.models.packing import pack
from surfrl.models.tokens import Picture

_DIRECTIONS = 32  # each adapter gets its own mixtures of them
_SIZE = 40  # of an adapter's narrow values, in deviations of its layer's output
_RIDGE = 0.01  # of the mean square of a layer's input


class _Fit:
    """The sums that one layer's regression needs."""

    def __init__(self) -> None:
        self.gram: Any = 0
        self.cross: Any = 0
        self.squares, self.rows = 0.0, 0

    def add(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> None:
        with torch.autocast(inputs.device.type, enabled=False):
            rows = inputs.flatten(0, -2).float()
            self.gram += (rows.T @ rows).cpu()
            self.cross += (rows.T @ targets.to(rows.device)).cpu()
        self.squares += float(outputs.float().square().mean()) * len(rows)
        self.rows += len(rows)

    def matrix(self, rank: int, generator: torch.Generator) -> Tensor:
        ridge = _RIDGE * self.gram.diagonal().mean() * torch.eye(len(self.gram))
        directions: Tensor = torch.linalg.solve(self.gram + ridge, self.cross).T
        mixture = torch.randn(rank, len(directions), generator=generator) / len(directions) ** 0.5
        size: float = _SIZE * (self.squares / self.rows) ** 0.5
        return size * mixture @ directions


@torch.no_grad()
def aim(forward: Forward, kinds: Sequence[Sequence[Item]], config: Config) -> None:
    """`kinds` has the examples of each task. Every rank calls this with all of them."""
    policy = forward.policy
    layers = [
        layer
        for name, layer in policy.layers.named_modules()
        if name.endswith(".v_proj") and hasattr(layer, "lora_A")
    ]
    if not policy.packed:
        raise InputError(
            f"{config.model.name} takes the plain path. Set warm_start.aim_episodes=0."
        )
    differences = forward.run(lambda: _differences(forward, kinds))
    if not differences:
        return
    fits, targets = {layer: _Fit() for layer in layers}, torch.empty(0)
    hooks = [
        layer.register_forward_hook(lambda own, given, made: fits[own].add(given[0], made, targets))
        for layer in layers
    ]
    nothing = torch.zeros_like(next(iter(differences.values())))
    everything, share = [item for kind in kinds for item in kind], config.learner.share_prefixes
    try:
        for items in micro_batches(everything, config.learner.micro_batch_tokens, share, 1)[0]:
            row = pack([item.tokens for item in items], share).tokens
            places = zip(row.keys.tolist(), row.slots.tolist(), strict=True)
            targets = torch.stack([differences.get(place, nothing) for place in places])
            forward.scores(items)
    finally:
        for hook in hooks:
            hook.remove()
        forward.release()
    generator = torch.Generator().manual_seed(config.run.seed)
    for layer, fit in fits.items():
        own, rows = weights.local_part(down := layer.lora_A["default"].weight)
        own += fit.matrix(len(down), generator)[rows].to(own)


def _differences(
    forward: Forward, kinds: Sequence[Sequence[Item]]
) -> dict[tuple[int, int], Tensor]:
    """For each picture's key and slot: how that token differs from the same one of the task's other
    screenshots, along the main directions, each with a variance of 1."""
    places: list[tuple[int, int]] = []
    centred = []
    for items in kinds:
        by_size: dict[tuple[int, int], dict[int, Picture]] = defaultdict(dict)
        for picture in (each for item in items for each in item.tokens.shown()):
            by_size[picture.rows, picture.columns][picture.key] = picture
        for alike in (each for each in by_size.values() if len(each) > 1):
            features = torch.stack(forward.policy.features(list(alike.values())))
            features = features[:, :, 0].float().cpu()
            features -= features.mean(0)
            # Tasks and slots count alike, however little of the page changes in them.
            spread = features.square().mean((0, 2), keepdim=True).sqrt()
            centred.append((features / spread.clamp(min=1e-6)).flatten(0, 1))
            places += [(key, slot) for key in alike for slot in range(features.shape[1])]
    if not centred:
        return {}
    with torch.autocast("cpu", enabled=False):
        scores, sizes, _ = torch.linalg.svd(torch.cat(centred), full_matrices=False)
    real = (sizes > 1e-3 * sizes[0])[:_DIRECTIONS]
    return dict(zip(places, scores[:, :_DIRECTIONS] * real * len(places) ** 0.5, strict=True))
