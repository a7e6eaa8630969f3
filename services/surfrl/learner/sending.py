"""A version's weights, straight to the replicas. The first rank sends for all."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from surfrl.learner.ranks import Ranks
from surfrl.models import broadcasts
from surfrl.v1.common_pb2 import Broadcast


def send_weights(folder: Path, broadcast: Broadcast, ranks: Ranks, host: str) -> None:
    """Every rank calls this, with the folder that holds its own files of the version."""
    own = {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}
    listed = map(json.loads, ranks.gather(json.dumps(own).encode()))
    files = sorted((name, size, n) for n, each in enumerate(listed) for name, size in each.items())
    pieces = itertools.chain.from_iterable(
        _on_first(folder / name, size, owner, ranks) for name, size, owner in files
    )

    def work() -> None:
        try:
            if ranks.rank == 0:
                with broadcasts.joined(broadcast, 0, host) as share:
                    for piece in pieces:
                        share(piece)
        finally:
            for _ in pieces:  # after a failure too, or the other ranks would wait for ever
                pass

    ranks.together(work)


def _on_first(path: Path, size: int, owner: int, ranks: Ranks) -> Iterator[Tensor]:
    """The first rank gets the file's pieces. Its owner sends them as it is iterated."""
    sizes = broadcasts.piece_sizes(size)
    if ranks.rank == owner:
        for piece in torch.from_file(str(path), size=size, dtype=torch.uint8).split(sizes):
            if owner:
                ranks.send(piece, 0)
            else:
                yield piece
    elif ranks.rank == 0:
        yield from (ranks.receive(torch.Size([each]), torch.uint8, owner) for each in sizes)
