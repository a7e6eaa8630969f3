"""Many sequences in one row, each shared prefix once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from surfrl.models.tokens import Ints, Tokens, joined, shared_length


@dataclass(frozen=True)
class Pack:
    tokens: Tokens  # T tokens: prefix trees in depth-first order
    ends: Ints  # [T]; one past each token's last descendant
    places: list[Ints]  # for each sequence, where its tokens are in the row


def prefix_order(sequences: Sequence[Tokens]) -> list[int]:
    """An order in which sequences with a common prefix are neighbours."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].keys.tobytes())


def pack(sequences: Sequence[Tokens], share: bool = True) -> Pack:
    places = [np.empty(0, np.int64)] * len(sequences)
    ends = np.zeros(sum(map(len, sequences)), np.int64)
    pieces, length, previous = [], 0, None
    for index in prefix_order(sequences):
        sequence, inherited = sequences[index], np.empty(0, np.int64)
        if share and previous is not None:
            inherited = places[previous][: shared_length(sequence.keys, sequences[previous].keys)]
        pieces.append(sequence[len(inherited) :])
        own = np.arange(length, length + len(pieces[-1]))
        places[index] = np.concatenate([inherited, own])
        length += len(own)
        ends[places[index]] = length
        previous = index
    return Pack(joined(pieces), ends[:length], places)
