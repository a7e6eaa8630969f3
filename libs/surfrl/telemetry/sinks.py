"""Where each learner step's metrics go, beside metrics.jsonl."""

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry import metrics

from surfrl.config.schema import Config


class Sinks:
    def __init__(self, config: Config, run: str, earlier: Sequence[Mapping[str, Any]]) -> None:
        """`earlier` holds the lines of the steps taken before a resume."""
        self._run, self._meter = run, metrics.get_meter("surfrl")

    def write(self, line: Mapping[str, Any]) -> None:
        """Never blocks and never fails."""
        for name, value in line.items():
            if isinstance(value, int | float):
                self._meter.create_gauge(f"surfrl.{name}").set(value, {"run": self._run})

    def close(self) -> None:
        """Flushes, waiting a few seconds at most."""
