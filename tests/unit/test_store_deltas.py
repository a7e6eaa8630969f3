import contextlib

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from surfrl.errors import DamagedError
from surfrl.store import deltas


@st.composite
def histories(draw):
    """Byte strings of one length, each a rewrite or a sparse edit of the one before."""
    size = draw(st.integers(0, 200))
    anything = st.binary(min_size=size, max_size=size)
    history = [draw(anything)]
    for _ in range(draw(st.integers(1, 4))):
        edited = bytearray(draw(st.just(history[-1]) | anything))
        for place, value in draw(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)))):
            if place < size:
                edited[place] = value
        history.append(bytes(edited))
    return history


@given(histories())
def test_a_chain_of_differences_gives_back_every_byte(history):
    chain = list(map(deltas.encode, history, history[1:]))
    assert deltas.apply(history[0], *chain) == history[-1]


@pytest.mark.parametrize("start", [0, 1, 0x7F80, 0x7FFF, 0x8000, 0xFFFF])
def test_any_word_can_become_any_other_including_nan_and_signed_zero(start):
    old, new = np.full(2**16, start, "<u2").tobytes(), np.arange(2**16, dtype="<u2").tobytes()
    assert deltas.apply(old, deltas.encode(old, new)) == new


def test_sparse_steps_cost_little_more_than_their_entropy():
    random, share = np.random.default_rng(0), 0.05
    old = random.integers(2**16, size=2**20, dtype=np.uint16)
    steps = random.choice([0, 1, -1], len(old), p=[1 - share, share / 2, share / 2])
    bits = -(1 - share) * np.log2(1 - share) - share * np.log2(share / 2)
    difference = deltas.encode(old.tobytes(), (old + steps).astype(np.uint16).tobytes())
    assert len(difference) < 1.25 * bits / 8 * len(old)


@given(st.binary(max_size=40), st.binary(max_size=60), st.booleans())
def test_junk_is_refused_as_damage_or_keeps_the_length(old, junk, framed):
    with contextlib.suppress(DamagedError):
        assert len(deltas.apply(old, zstandard.compress(junk) if framed else junk)) == len(old)


def test_a_difference_for_another_length_is_refused():
    with pytest.raises(DamagedError, match="does not fit"):
        deltas.apply(bytes(640), deltas.encode(bytes(64), b"\1" * 64))


def test_a_difference_that_would_unpack_to_a_huge_size_is_refused():
    with pytest.raises(DamagedError, match="larger"):
        deltas.apply(bytes(64), zstandard.compress(bytes(2**24)))


def test_a_difference_stored_in_format_1_still_applies():
    stored = bytes.fromhex("28b52ffd200810000006801800000cff19180000001b00010000")
    assert deltas.apply(b"old weights, odd.", stored) == b"old weighty, add!"
