"""A frozen vision tower's output for a whole step: computed once, on one rank, and kept."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import psutil
import torch
from torch import Tensor

from surfrl.config.learner import LearnerConfig
from surfrl.learner.batches import Item
from surfrl.learner.forward import Forward
from surfrl.learner.ranks import Ranks
from surfrl.models.tokens import Picture

_PICTURES_AT_ONCE = 16  # on the GPU, on their way to the machine's memory


@dataclass
class _Need:
    picture: Picture
    ranks: list[int] = field(default_factory=list)  # that train on it

    @property
    def owner(self) -> int:
        return self.ranks[self.picture.key % len(self.ranks)]


@contextlib.contextmanager
def features_held(
    items_by_rank: Sequence[Iterable[Item]], forward: Forward, ranks: Ranks, settings: LearnerConfig
) -> Iterator[None]:
    """Every rank calls this with the same items. What does not fit is computed when it is met."""
    policy = forward.policy
    if policy.packed and not policy.processor.settings.train_vision:
        quarter = psutil.virtual_memory().total / 4 / settings.ranks
        own = quarter if settings.features_mib is None else settings.features_mib * 2**20
        budget = ranks.sum(own)[0] / ranks.size  # all must come to the same choice
        if needs := _fitting(_needs(items_by_rank), forward, budget, ranks.size):
            held = _compute([need for need in needs if need.owner == ranks.rank], forward)
            _exchange(needs, held, forward, ranks)
            policy.held_features = held
    try:
        yield
    finally:
        policy.held_features = {}


def _needs(items_by_rank: Sequence[Iterable[Item]]) -> list[_Need]:
    needs: dict[str, _Need] = {}
    for rank, items in enumerate(items_by_rank):
        for item in items:
            for picture in item.whole.pictures.values():
                need = needs.setdefault(picture.digest, _Need(picture))
                if rank not in need.ranks:
                    need.ranks.append(rank)
    return list(needs.values())


def _fitting(needs: list[_Need], forward: Forward, budget: float, ranks: int) -> list[_Need]:
    room, fitting = [budget] * ranks, []
    for need in needs:
        size = _shape(need.picture, forward).numel() * forward.dtype.itemsize
        if all(room[rank] >= size for rank in need.ranks):
            fitting.append(need)
            for rank in need.ranks:
                room[rank] -= size
    return fitting


@torch.no_grad()
def _compute(needs: list[_Need], forward: Forward) -> dict[str, Tensor]:
    held = {}

    def work() -> None:
        for start in range(0, len(needs), _PICTURES_AT_ONCE):
            pictures = [need.picture for need in needs[start : start + _PICTURES_AT_ONCE]]
            for picture, features in zip(pictures, forward.policy.features(pictures), strict=True):
                held[picture.digest] = features.to("cpu", forward.dtype)

    forward.run(work)
    forward.release()
    return held


def _exchange(needs: list[_Need], held: dict[str, Tensor], forward: Forward, ranks: Ranks) -> None:
    """All ranks go through the pictures in one order, so no two wait for each other."""
    for need in needs:
        for rank in need.ranks:
            if rank != need.owner == ranks.rank:
                ranks.send(held[need.picture.digest], rank)
            elif need.owner != rank == ranks.rank:
                shape = _shape(need.picture, forward)
                held[need.picture.digest] = ranks.receive(shape, forward.dtype, need.owner)


def _shape(picture: Picture, forward: Forward) -> torch.Size:
    processor, connector = forward.policy.processor, forward.policy.connector
    width = connector.in_features if connector else processor.config.get_text_config().hidden_size
    return torch.Size([picture.rows * picture.columns, processor.family.levels, width])
