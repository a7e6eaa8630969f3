"""The names of content: BLAKE3, as 64 lower-case hex digits."""

from pathlib import Path

from blake3 import blake3


def digest_of(data: bytes | memoryview) -> str:
    return blake3(data).hexdigest()


def digest_of_file(path: Path) -> str:
    hasher, block = blake3(), memoryview(bytearray(2**20))
    with path.open("rb", buffering=0) as source:
        while count := source.readinto(block):
            hasher.update(block[:count])
    return hasher.hexdigest()
