"""A sink process's standard input: an `Opening`, then the lines of metrics.jsonl."""

import itertools
import json
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import structlog
from pydantic import BaseModel

from surfrl.config.schema import Config
from surfrl.telemetry import logs


class Opening(BaseModel):
    run: str
    config: Config


@dataclass(frozen=True)
class Step:
    number: int
    values: dict[str, float]  # without those that are null


def run_sink(name: str, sink: Callable[[Opening, Iterator[Step]], None]) -> None:
    """Calls `sink` once there is a step, so an evaluation leaves nothing behind."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input, and so loses no step
    logs.configure("coordinator")
    lines = (line for line in sys.stdin.buffer if line.endswith(b"\n"))
    if not (first := list(itertools.islice(lines, 2)))[1:]:
        return
    opening = Opening.model_validate_json(first[0])
    try:
        sink(opening, map(_step, itertools.chain(first[1:], lines)))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        structlog.get_logger().warning(
            "a metric sink failed", sink=name, run=opening.run, cause=cause
        )
        sys.exit(1)


def _step(text: bytes) -> Step:
    line = json.loads(text)
    number = line.pop("step")
    return Step(number, {key: each for key, each in line.items() if isinstance(each, int | float)})
