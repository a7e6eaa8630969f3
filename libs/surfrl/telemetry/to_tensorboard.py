"""The process that writes TensorBoard events."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from surfrl.telemetry.feed import Opening, Step, run_sink

_PREFIX = "events.out.tfevents."


def write_events(opening: Opening, steps: Iterator[Step]) -> None:
    folder = opening.config.run.dir / "tensorboard"
    folder.mkdir(exist_ok=True)
    last = _last_step(folder)
    missing = (step for step in steps if step.number > last)
    if (first := next(missing, None)) is None:
        return
    # TensorBoard reads files in the order of their names. An old one may end in a torn record,
    # so it is never appended to.
    with (folder / f"{_PREFIX}{first.number:010d}.surfrl").open("wb") as file:
        records = RecordWriter(file)
        header = Event(wall_time=time.time(), file_version="brain.Event:2")
        records.write(header.SerializeToString())
        for step in itertools.chain([first], missing):
            event = Event(wall_time=time.time(), step=step.number)  # one record: whole or absent
            for name, value in step.values.items():
                event.summary.value.add(tag=name, simple_value=value)
            records.write(event.SerializeToString())
            records.flush()


def _last_step(folder: Path) -> int:
    files = folder.glob(f"{_PREFIX}*.surfrl")
    events = (event for path in files for event in LegacyEventFileLoader(str(path)).Load())
    return max((int(event.step) for event in events), default=0)


if __name__ == "__main__":
    run_sink("tensorboard", write_events)
