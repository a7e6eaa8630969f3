"""A manifest's rules, and its stored form: a line with the digest of the JSON that follows."""

import json

from google.protobuf import json_format

from surfrl.errors import DamagedError, InputError
from surfrl.store import layout
from surfrl.store.digests import digest_of
from surfrl.v1 import checkpoints_pb2 as pb


def check(manifest: pb.Manifest) -> None:
    layout.check_format(manifest.format, layout.check_version(manifest.id))
    if manifest.format < 1:
        raise InputError(f"Set the manifest's format to {layout.FORMAT}.")
    if len(manifest.files) > layout.MAX_FILES:
        raise InputError(f"A version has at most {layout.MAX_FILES} files.")
    if pb.Manifest(metadata=manifest.metadata).ByteSize() > layout.MAX_METADATA_BYTES:
        raise InputError(f"A version has at most {layout.MAX_METADATA_BYTES} bytes of metadata.")
    if len({file.name.lower() for file in manifest.files}) < len(manifest.files):
        raise InputError("The files of a version need names that differ in more than case.")
    for file in manifest.files:
        layout.check_file_name(file.name)
        layout.check_ticket(file.upload)
        for digest in (file.digest, *file.chunks):
            layout.check_digest(digest)
        if file.size < 0 or len(file.chunks) != layout.chunk_count(file.size):
            raise InputError(f"{file.name} needs one chunk for every {layout.CHUNK_BYTES} bytes.")
        if file.HasField("base") and not 0 <= file.base < manifest.id.number:
            raise InputError(f"The base of {file.name} must be an earlier version.")


def content(manifest: pb.Manifest) -> dict[str, str]:
    """What the version is, however it is stored: each file's digest by name."""
    return {file.name: file.digest for file in manifest.files}


def dump(manifest: pb.Manifest) -> bytes:
    body = json_format.MessageToJson(manifest, preserving_proto_field_name=True).encode()
    return digest_of(body).encode() + b"\n" + body


def parse(stored: bytes, version: pb.VersionId) -> pb.Manifest:
    digest, _, body = stored.partition(b"\n")
    if digest_of(body).encode() == digest:
        document = json.loads(body)
        layout.check_format(document["format"], version)
        manifest = json_format.ParseDict(document, pb.Manifest(), ignore_unknown_fields=True)
        if manifest.id == version:
            return manifest
    raise DamagedError(f"The manifest of {layout.describe(version)} is damaged.")
