"""Keeps episodes running ahead of the learner, as far as the bound on staleness allows.

A group drawn under version v must be trained by step v + max_staleness + 1. Groups are drawn only
while the steps up to there have room, and a step waits for the groups that are due in it. So no
finished work is thrown away, and long episodes are trained on as often as short ones.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

from surfrl.algorithms.base import Algorithm
from surfrl.config.schema import Config
from surfrl.coordinator.batches import Gathered
from surfrl.coordinator.clients.replicas import Route
from surfrl.coordinator.progress import Progress
from surfrl.coordinator.rollout import seeds
from surfrl.coordinator.rollout.episodes import Assignment, Runner
from surfrl.coordinator.rollout.groups import Group, fate_of, make_batch, metrics_of, stored_groups
from surfrl.coordinator.rollout.stalls import Stalls
from surfrl.runs.journal import Slot
from surfrl.runs.summary import Summary
from surfrl.tasks.sampling import TaskSampler, step_limit
from surfrl.tasks.task import Task
from surfrl.v1.episode_pb2 import OUTCOME_BLOCKED


class Rollout:
    """The source of batches in reinforcement learning."""

    def __init__(
        self,
        runner: Runner,
        progress: Progress,
        config: Config,
        tasks: Sequence[Task],
        algorithm: Algorithm,
        summary: Summary,
    ) -> None:
        self._runner, self._progress, self._journal = runner, progress, runner.journal
        self._settings, self._limits, self._seed = config.rollout, config.tasks, config.run.seed
        self._tasks, self._algorithm = tasks, algorithm
        self._rest_seconds = config.judge.rest_hours * 3600
        self._sampler = TaskSampler(tasks, config.tasks, self._seed)
        self._stalls = Stalls(runner)
        self.last_step = summary.cloning_steps + config.run.steps
        # Groups from before an accepted change are no part of any later batch.
        self._first_step = 1 + max([summary.cloning_steps, *(c.step for c in summary.changes)])
        self._served = summary.steps
        self._drawn = self._journal.groups_drawn()
        self._flying = {group.id: group for group in stored_groups(self._journal, None)}
        self._useful: list[Group] = []  # finished, and waiting for a step
        self._dropped: list[Group] = []  # finished, with nothing to teach
        self._unscored: list[Group] = []  # these take no room, so that an outage uses up no step
        self._batched = self._journal.last_batch()
        self._episodes = 0  # in flight
        self._changed = asyncio.Event()
        if config.tasks.focus:
            for position, fate in self._journal.fates_from(self._first_step):
                self._sampler.record(position, fate == "trained")
        for site, until in self._journal.resting_sites():
            self._rest(site, min(until, time.time() + self._rest_seconds))

    async def run(self) -> None:
        """Finishes the groups that were under way, and draws new ones until it is cancelled."""
        async with asyncio.TaskGroup() as running:
            for group in list(self._flying.values()):
                self._launch(group, running)
            while True:
                await asyncio.sleep(0)  # lets the last group queue for its pages
                await self._runner.browsers.vacancy()
                await self._until(self._has_room)
                await self._until(lambda: not (self._stalls.failing and self._flying))
                await self._stalls.wait_if_failing()
                await self._progress.unpaused.wait()
                if self._has_room():
                    group = Group(self._drawn, self._sampler.draw(self._drawn), self._served)
                    self._journal.add_group(group.id, group.position, group.version)
                    self._drawn += 1
                    self._flying[group.id] = group
                    self._launch(group, running)

    async def gather(self, step: int) -> Gathered:
        journal, algorithm = self._journal, self._algorithm
        if journal.batch(step) is not None:
            groups = stored_groups(journal, step)
        else:
            groups = await self._take(step)
            earlier = range(max(self._first_step, step - algorithm.history + 1), step)
            recent = [*(stored_groups(journal, each) for each in earlier), groups]
            size = self._settings.groups_per_step * self._settings.group_size
            batch = make_batch(recent, algorithm, size, self._seed, step)
            journal.add_batch(step, batch, {group.id: group.fate or "" for group in groups})
        episodes = sum(len(group.entries) for group in groups)
        return Gathered(episodes, metrics_of(groups, step), self._stalls.dead_end(groups))

    def waiting(self) -> list[int]:
        oldest = sorted(self._useful, key=lambda group: group.id)[: self._settings.groups_per_step]
        return [episode.id for group in oldest for episode in group.scored]

    def served(self, version: int) -> None:
        self._served = version
        self._changed.set()

    async def _take(self, step: int) -> list[Group]:
        """The groups that this step accounts for, trained or not."""
        wanted, most = self._settings.groups_per_step, self._most_per_step

        def due(group: Group) -> bool:
            return group.version + self._settings.max_staleness < step

        def ready() -> bool:
            finished = len(self._useful) + len(self._dropped)
            oldest = next(iter(self._flying.values()), None)  # versions rise with the ids
            enough = len(self._useful) >= wanted or finished >= most
            return enough and not (oldest and due(oldest))

        await self._until(ready)
        self._useful.sort(key=lambda group: group.id)
        count = max(wanted, sum(map(due, self._useful)))
        groups = [*self._useful[:count], *self._dropped, *self._unscored]
        groups.sort(key=lambda group: group.id)
        self._useful, self._dropped, self._unscored = self._useful[count:], [], []
        for group in groups:
            # Only a resume with a lower bound can bring this about.
            if group.fate == "trained" and group.staleness(step) > self._settings.max_staleness:
                group.fate = "stale"
        self._batched = step
        self._changed.set()
        return groups

    @property
    def _most_per_step(self) -> int:
        return self._settings.groups_per_step * self._settings.oversampling

    def _has_room(self) -> bool:
        settings = self._settings
        last = min(self._served + settings.max_staleness + 1, self.last_step)
        steps = last - self._batched  # those that a new group could still be trained in
        useful = len(self._flying) + len(self._useful)
        return (
            useful < steps * settings.groups_per_step
            and useful + len(self._dropped) < steps * self._most_per_step
            and (not self._episodes or self._episodes + settings.group_size <= settings.concurrency)
        )

    def _launch(self, group: Group, running: asyncio.TaskGroup) -> None:
        missing = set(range(self._settings.group_size)) - {e.member for e in group.entries}
        seed, route = seeds.training_page(self._seed, group.id), Route()
        task = self._tasks[group.position].instance(seed, held_out=False)
        self._episodes += len(missing)
        for member in sorted(missing):
            assignment = Assignment(
                Slot("train", 0, group.id, member),
                task,
                seed,
                step_limit(task, self._limits, evaluation=False),
                self._settings.temperature,
                ("train", self._seed),
                group.version,
                route,
            )
            running.create_task(self._play(group, assignment))
        self._settle(group)

    async def _play(self, group: Group, assignment: Assignment) -> None:
        entry = await self._runner.fill(assignment)
        self._progress.add_episode(entry)
        self._episodes -= 1
        group.entries.append(entry)
        self._settle(group)

    def _settle(self, group: Group) -> None:
        if len(group.entries) == self._settings.group_size:
            del self._flying[group.id]
            group.fate = fate_of(group, self._algorithm)
            places = {"trained": self._useful, "uniform": self._dropped, "unscored": self._unscored}
            places[group.fate].append(group)
            self._sampler.record(group.position, group.fate == "trained")
            self._stalls.note(group)
            # One verdict among many may be the judge's mistake.
            blocked = [entry for entry in group.entries if entry.outcome == OUTCOME_BLOCKED]
            if 2 * len(blocked) >= len(group.entries):
                self._rest(blocked[0].site, time.time() + self._rest_seconds)
        self._changed.set()

    def _rest(self, site: str, until: float) -> None:
        self._sampler.rest(site, until)
        self._journal.rest_site(site, until)
        if until > time.time():
            self._runner.warn(
                "Some sites blocked the agent. While other sites work, no task is drawn from them "
                "for judge.rest_hours."
            )

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
