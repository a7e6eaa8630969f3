"""Which tasks to run."""

from surfrl.config.section import Section


class TasksConfig(Section):
    """The tasks, and how they are drawn."""

    train: str | tuple[str, ...] = ()
    """A task file, or a list such as `[miniwob/click-button,miniwob/click-link]`."""
    eval: str | tuple[str, ...] | None = None
    """Tasks for evaluation. Built-in training tasks are the default, on held-out seeds."""
