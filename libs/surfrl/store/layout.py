"""What the client and the service agree on: the format, its limits and the shape of names."""

import re

from surfrl.errors import InputError
from surfrl.v1 import checkpoints_pb2 as pb

FORMAT = 1  # covers the manifest, the chunk size and the coding of differences
CHUNK_BYTES = 8 * 2**20
MAX_BLOB_BYTES = 32 * 2**20
MAX_FILES = 10_000
MAX_METADATA_BYTES = 4 * 2**20
MAX_CHAIN = 64  # versions that a fetch may have to read
HOLD_SECONDS = 300

KINDS = {pb.KIND_WEIGHTS: "weights", pb.KIND_STATE: "state"}

_RUN = re.compile(r"[A-Za-z0-9_-]{1,64}")
_DIGEST = re.compile(r"[0-9a-f]{64}")
_TICKET = re.compile(r"[0-9a-f]{32}")
_FILE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+=-]{0,199}")


def check_run(run: str) -> str:
    return _check(_RUN, run, "A run id has 1 to 64 letters, digits, _ or -")


def check_digest(digest: str) -> str:
    return _check(_DIGEST, digest, "A digest has 64 lower-case hex digits")


def check_ticket(ticket: str) -> str:
    return _check(_TICKET, ticket, "An upload or a holder is named by 32 lower-case hex digits")


def check_file_name(name: str) -> str:
    return _check(_FILE, name, "A file name has up to 200 letters, digits or _.+=- and no folder")


def check_version(version: pb.VersionId) -> pb.VersionId:
    check_run(version.run)
    if version.kind not in KINDS or version.number < 0:
        raise InputError("A version is of KIND_WEIGHTS or KIND_STATE, with a number from 0.")
    return version


def check_format(number: int, version: pb.VersionId) -> None:
    if number > FORMAT:
        raise InputError(
            f"The manifest of {describe(version)} has format {number}, and this surfrl reads "
            f"formats up to {FORMAT}. Upgrade surfrl."
        )


def chunk_count(size: int) -> int:
    return -(-size // CHUNK_BYTES)


def sibling(version: pb.VersionId, number: int) -> pb.VersionId:
    return pb.VersionId(run=version.run, kind=version.kind, number=number)


def describe(version: pb.VersionId) -> str:
    return f"{KINDS.get(version.kind, 'unknown')} version {version.number} of run {version.run}"


def _check(pattern: re.Pattern[str], name: str, rule: str) -> str:
    if not pattern.fullmatch(name):
        raise InputError(f"{rule}; got {name[:80]!r}.")
    return name
