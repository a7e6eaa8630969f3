"""A reward function of the user's own."""

import asyncio
import concurrent.futures
import inspect
import numbers
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surfrl.config.plugins import load_function
from surfrl.errors import InputError, RunError
from surfrl.tasks.task import Task


@dataclass(frozen=True)
class Attempt:
    """A finished episode, as a reward function gets it."""

    task: Task
    """The task. `task.extra` holds the fields of its row that surfrl has no use for."""
    instruction: str
    """What the agent was asked."""
    answer: str | None
    """Its answer, or None if it gave none."""
    steps: int
    """How many episode steps it took."""
    visited: tuple[str, ...]
    """The address before each step."""
    url: str
    """The last page's address."""
    title: str
    """The last page's title."""
    text: str
    """The last page's visible text. It is empty for a built-in page."""
    selected: str | None
    """The text or value of the element that the task's `expect_selector` matches, if any."""
    page_reward: float | None
    """A built-in page's own reward, from -1 to 1, if it ended the episode."""


class RewardFunction:
    def __init__(self, name: str, seconds: float) -> None:
        self._name = name
        self._seconds = seconds
        self._function = load_function(name)
        try:
            inspect.signature(self._function).bind(None)
        except (TypeError, ValueError):
            raise InputError(f"tasks.reward: {name} must take one argument, an Attempt.") from None

    async def __call__(self, attempt: Attempt) -> float:
        """From 0 to 1. Raises RunError if the function fails, is late or returns anything else."""
        deadline = asyncio.timeout(self._seconds)
        try:
            async with deadline:
                value = await asyncio.wrap_future(self._start(attempt))
                if inspect.isawaitable(value):
                    value = await value
        except Exception as error:
            if deadline.expired():
                raise RunError(f"{self._name} took more than {self._seconds:g} s.") from None
            cause = error.__cause__ if isinstance(error, _RaisedError) else error
            assert cause is not None
            frame = traceback.extract_tb(cause.__traceback__)[-1]
            where = f"{Path(frame.filename).name}, line {frame.lineno}"
            raise RunError(f"{self._name} raised {cause!r:.300} ({where}).") from None
        if isinstance(value, numbers.Real | np.bool_) and not value < 0 and value <= 1:
            return float(value)
        raise RunError(f"{self._name} returned {value!r:.80}, and not a number from 0 to 1.")

    def _start(self, attempt: Attempt) -> concurrent.futures.Future[object]:
        """In a daemon thread: a pool's thread that never returns would keep the process alive."""
        future: concurrent.futures.Future[object] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def call() -> None:
            try:
                future.set_result(self._function(attempt))
            except BaseException as error:
                wrapped = _RaisedError()
                wrapped.__cause__ = error
                future.set_exception(wrapped)

        threading.Thread(target=call, daemon=True).start()
        return future


class _RaisedError(Exception):
    """Carries even SystemExit and StopIteration across a future, as its cause."""
