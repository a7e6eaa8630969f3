"""Lossless differences between two byte strings of one length, tuned for 16-bit weights.

A small optimiser step leaves most bf16 values as they were and moves the rest to a neighbour. So
a difference is a bitmap of the 16-bit words that changed, then the low and the high bytes of their
wrapping differences, zigzagged so that small steps in either direction are small numbers.
"""

import numpy as np
import zstandard
from numpy.typing import NDArray

from surfrl.errors import DamagedError
from surfrl.store.wire import Bytes

# The streams have only chance repeats, which cost more as matches than under entropy coding.
_PACKING = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


def encode(old: bytes, new: bytes) -> bytes:
    assert len(old) == len(new)
    before, after = _words(old), _words(new)
    changed = before != after
    where = np.flatnonzero(changed)
    steps = (after[where] - before[where]).view(np.int16)
    zigzag = ((steps << 1) ^ (steps >> 15)).view(np.uint16)
    streams = [np.packbits(changed), zigzag.astype(np.uint8), (zigzag >> 8).astype(np.uint8)]
    packer = zstandard.ZstdCompressor(compression_params=_PACKING).compressobj(
        sum(map(len, streams))
    )
    # A block of its own gives each stream its own Huffman table.
    blocks = [
        packer.compress(stream.tobytes()) + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for stream in streams
    ]
    return b"".join([*blocks, packer.flush()])


def apply(old: Bytes, *differences: Bytes) -> bytes:
    """What `old` becomes after each difference in turn."""
    words = _words(old).copy()
    bitmap_bytes = -(-len(words) // 8)
    for difference in differences:
        streams = np.frombuffer(_unpack(difference, bitmap_bytes + words.nbytes), np.uint8)
        where = np.flatnonzero(np.unpackbits(streams[:bitmap_bytes])[: len(words)].view(bool))
        if len(streams) != bitmap_bytes + 2 * len(where):
            raise DamagedError("A difference does not fit its base.")
        low, high = streams[bitmap_bytes:].reshape(2, len(where)).astype(np.uint16)
        zigzag = low | (high << 8)
        words[where] += (zigzag >> 1) ^ -(zigzag & 1)
    return words.view(np.uint8)[: len(old)].tobytes()


def _words(data: Bytes) -> NDArray[np.uint16]:
    return np.frombuffer(bytes(data) + b"\0" if len(data) % 2 else data, "<u2")


def _unpack(frame: Bytes, limit: int) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= limit:
            raise DamagedError("A difference is larger than its base allows.")
        return zstandard.ZstdDecompressor().decompress(frame)
    except zstandard.ZstdError as error:
        raise DamagedError(f"A difference cannot be unpacked: {error}.") from None
