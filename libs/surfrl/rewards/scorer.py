"""Gives each finished episode its reward, or the reason that it has none."""

from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from surfrl.config.schema import Config
from surfrl.errors import InputError
from surfrl.tasks.task import Task
from surfrl.v1.browsers_pb2 import ReadPageResponse
from surfrl.v1.episode_pb2 import OUTCOME_SCORED, Episode


class Scorer:
    def __init__(self, config: Config, cache: Path) -> None:
        self._config = config

    def check(self, tasks: Iterable[Task]) -> None:
        if not all(task.builtin for task in tasks):
            raise InputError("Only built-in pages can be scored.")

    def selectors(self, task: Task) -> list[str] | None:
        return None

    async def score(
        self,
        task: Task,
        episode: Episode,
        page: ReadPageResponse | None,
        screenshot: Callable[[str], Awaitable[bytes]],
    ) -> None:
        episode.outcome = OUTCOME_SCORED
        episode.reward = float(episode.last.reward >= 1)

    def usage(self) -> dict[str, float]:
        return {}

    async def close(self) -> None:
        return
