"""Reading back what the metric sinks wrote."""

import struct

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

_BLOCK, _HEADER = 32768, 7  # of the LevelDB log format, which wandb's offline files have


def offline_wandb(scratch):
    """Variables that keep wandb off the network and out of the home folder."""
    folders = {f"WANDB_{name}_DIR": str(scratch) for name in ("CACHE", "CONFIG", "DATA")}
    return {"WANDB_MODE": "offline", "WANDB_API_KEY": "5ec2e7" * 6 + "abcd", **folders}


def from_tensorboard(folder, name):
    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(name)]


def from_wandb(folder, name):
    from wandb.proto.wandb_internal_pb2 import Record

    records = [
        Record.FromString(record)
        for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))
        for record in _records(path.read_bytes())
    ]
    return [
        (record.history.step.num, float(item.value_json))
        for record in records
        for item in record.history.item
        if name in (item.key, *item.nested_key)
    ]


def _records(data):
    assert data.startswith(b":W&B")
    at, record = _HEADER, b""
    while at + _HEADER <= len(data):
        if (room := _BLOCK - at % _BLOCK) < _HEADER:
            at += room
            continue
        length, kind = struct.unpack_from("<4xHB", data, at)
        record += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if kind in (1, 4):  # a whole record, or the last part of one
            yield record
            record = b""
