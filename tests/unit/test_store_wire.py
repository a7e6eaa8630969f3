import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from surfrl.store import wire
from surfrl.v1 import checkpoints_pb2 as pb

CHUNK = pb.ChunkId(run="run", upload="a" * 32, digest="b" * 64)


@pytest.mark.parametrize("size", [0, 1, 127, 128, 2**14 - 1, 2**14, 2**21 - 1, 2**21])
def test_the_encoding_agrees_with_protobuf_in_both_directions(size):
    data = b"\x12" * size
    for kind, fields in [(pb.PutChunkRequest, {"id": CHUNK}), (pb.GetChunkResponse, {})]:
        plain, joined = kind(data=data, **fields), wire.join(kind(**fields), data)
        assert kind.FromString(joined) == plain
        for raw in (joined, plain.SerializeToString()):
            message, found = wire.split(kind, raw)
            assert kind(data=bytes(found), **{f: getattr(message, f) for f in fields}) == plain


@given(st.integers(0, 8), st.binary(max_size=8))
def test_any_bytes_are_read_or_refused_as_protobuf_would(size, tail):
    raw = bytes([0x12, size]) + tail
    try:
        expected = pb.PutChunkRequest.FromString(raw).data
    except DecodeError:
        with pytest.raises(DecodeError):
            wire.split(pb.PutChunkRequest, raw)
    else:
        assert wire.split(pb.PutChunkRequest, raw)[1] == expected
