"""Tasks from wherever the settings name them."""

from collections.abc import Sequence
from dataclasses import dataclass

from surfrl.config.tasks import TasksConfig
from surfrl.tasks.builtin import check_builtin
from surfrl.tasks.task import Task


@dataclass(frozen=True)
class Splits:
    train: Sequence[Task]
    eval: Sequence[Task]
    warnings: list[str]
    fingerprint: str


def load_tasks(source: str | tuple[str, ...]) -> Sequence[Task]:
    names = (source,) if isinstance(source, str) else source
    for name in names:
        check_builtin(name)
    return [Task(name, "", name) for name in names]


def load_splits(config: TasksConfig) -> Splits:
    train = load_tasks(config.train)
    held_out = train if config.eval is None else load_tasks(config.eval)
    return Splits(train, held_out, [], repr((train, held_out)))
