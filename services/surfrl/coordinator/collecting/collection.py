"""Playing the training tasks for the sake of their episodes."""

import asyncio
import functools
import random
from collections.abc import Awaitable, Callable, Sequence

from surfrl.agent.marks import draw_marks
from surfrl.config.schema import Config
from surfrl.coordinator.collecting.budget import BudgetSpentError
from surfrl.coordinator.collecting.explorer import Explorer
from surfrl.coordinator.collecting.scripts import demonstrate
from surfrl.coordinator.progress import Progress
from surfrl.coordinator.rollout import seeds
from surfrl.coordinator.rollout.episodes import Assignment, Runner
from surfrl.coordinator.rollout.evaluation import Exam
from surfrl.errors import InputError
from surfrl.runs.journal import Entry, Slot
from surfrl.store.client import Store
from surfrl.tasks.sampling import step_limit
from surfrl.tasks.task import Task
from surfrl.v1.browsers_pb2 import Observation

_SEEDED_REPEATS = 20
_TEMPLATE_DRAWS = 1000
_PAGES_IN_A_ROW = 16


async def collect(
    config: Config, policy: str, tasks: Sequence[Task], runner: Runner, progress: Progress
) -> list[Entry]:
    """Gives the episodes, also those of earlier starts. `policy` is one of SCRIPTED_POLICIES, or
    `collect` for the runner's own player. It is also the episodes' phase in the journal."""
    play: Callable[[Assignment], Awaitable[Entry]] = runner.fill
    count = config.collect.episodes
    if shares := {name: share for name, share in config.collect.tasks.items() if share}:
        if unknown := shares.keys() - {task.task_id for task in tasks}:
            raise InputError(
                f"collect.tasks: {min(unknown)!r} is not the id of a training task. "
                "Correct it, or give it a share of 0."
            )
        most = 1 if policy == "demonstrations" else None  # each is replayed once
        tasks = [each for task in tasks for each in ([task] * shares.get(task.task_id, 0))[:most]]
    if policy == "demonstrations":
        tasks = [each for task in tasks for each in _recorded(task)]
        play, count = functools.partial(demonstrate, runner), len(tasks)
    elif policy == "explore":
        play = Explorer(runner, config.collect.tries).fill
    if not tasks:
        raise InputError("Only held-out values have a recording in their field `demonstration`.")
    if count is None:
        count = len(tasks) * (_SEEDED_REPEATS if any(task.seeded for task in tasks) else 1)
    exam, at_once = Exam(runner, _assignments(config, policy, tasks, count), play), None
    if policy == "explore":
        # A few tasks at a time, each for a run of its pages, find their tabs warm.
        at_once = _PAGES_IN_A_ROW * max(1, runner.browsers.capacity // 2)
        rounds = len(tasks) * _PAGES_IN_A_ROW
        exam.outstanding.sort(key=lambda a: (a.slot.group // rounds, a.slot.group % len(tasks)))
    exam.outstanding.reverse()  # it takes them from the end, and a cap should spare the first
    try:
        await exam.run(progress, at_once)
    except* BudgetSpentError:
        runner.warn(f"Collecting ended at collect.max_cost={config.collect.max_cost:g}.")
    return runner.journal.entries(policy, 0)


async def with_marks(store: Store, run: str, page: Observation) -> Observation:
    """The page as an agent that needs marks sees it. The plain screenshot stays in the store, for
    a student that needs none."""
    marked = Observation()
    marked.CopyFrom(page)
    plain = await store.get_blob(run, page.screenshot)
    drawn = await asyncio.to_thread(draw_marks, plain, page.elements)
    marked.screenshot = await store.put_blob(run, drawn)
    return marked


def _recorded(task: Task) -> list[Task]:
    """The task, if it has a recording. Of a template, its first example for each recording that
    training can draw, so that none of a held-out value is cloned."""
    first: dict[str, Task] = {}
    for example in task.examples:
        if example.demonstration:
            first.setdefault(example.demonstration, example)
    if first and task.variants:
        drawn = {task.instance(n, held_out=False).demonstration for n in range(_TEMPLATE_DRAWS)}
        return [example for path, example in first.items() if path in drawn]
    return list(first.values())


def _assignments(config: Config, phase: str, tasks: Sequence[Task], count: int) -> list[Assignment]:
    """The tasks in turn, so that a larger count only adds episodes. No page is a held-out one."""
    order, seed, assignments = list(tasks), config.run.seed, []
    random.Random(seed).shuffle(order)
    temperature = config.eval.temperature
    for number in range(count):
        page = seeds.training_page(seed, -1 - number)  # the groups of training count from 0
        task = order[number % len(order)].instance(page, held_out=False)
        assignments.append(
            Assignment(
                Slot(phase, 0, number, 0),
                task,
                page,
                step_limit(task, config.tasks, evaluation=False),
                config.rollout.temperature if temperature is None else temperature,
                ("collect", seed),
            )
        )
    return assignments
