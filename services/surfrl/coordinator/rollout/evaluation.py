"""Evaluation: a fixed set of episodes, run by the same runner, without a learner."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence

from surfrl.config.schema import Config
from surfrl.coordinator.failures import OUTAGES, Patience
from surfrl.coordinator.progress import Progress
from surfrl.coordinator.rollout import seeds
from surfrl.coordinator.rollout.episodes import Assignment, Runner
from surfrl.errors import RunError, UnreachableError
from surfrl.runs.journal import Entry, Slot
from surfrl.runs.summary import Evaluation, evaluation_of
from surfrl.tasks.sampling import step_limit
from surfrl.tasks.task import Task
from surfrl.v1.episode_pb2 import CAUSE_POLICY, CAUSE_SITE, OUTCOME_SCORED, OUTCOME_UNSCORED

_SEEDED_REPEATS = 50
_HOPELESS = 32  # unscored episodes in a row


def spread(tasks: Sequence[Task], episodes: int | None, seed: int) -> list[tuple[Task, int]]:
    """Each episode's task, and which repeat of that task it is."""
    if episodes is None:
        counts = [_SEEDED_REPEATS if task.seeded else 1 for task in tasks]
    else:
        tasks = list(tasks)
        random.Random(seed).shuffle(tasks)  # fewer episodes than tasks are a fair sample
        counts = [len(range(index, episodes, len(tasks))) for index in range(len(tasks))]
    return [(task, n) for task, count in zip(tasks, counts, strict=True) for n in range(count)]


def held_out(config: Config, tasks: Sequence[Task], phase: str, version: int) -> list[Assignment]:
    """The episodes of a test or a validation. Every version gets the same ones."""
    settings, validation = config.eval, phase == "validation"
    count = settings.validation_episodes if validation else settings.episodes
    page_of = seeds.validation_page if validation else seeds.held_out_page
    temperature = settings.temperature
    assignments = []
    for number, (task, repeat) in enumerate(spread(tasks, count, settings.seed)):
        page = page_of(settings.seed, task.task_id, repeat)
        assignments.append(
            Assignment(
                Slot(phase, version, number, 0),
                task.instance(page, held_out=True),
                page,
                step_limit(task, config.tasks, evaluation=True),
                config.rollout.temperature if temperature is None else temperature,
                ("validation" if validation else "eval", settings.seed),
                version,
            )
        )
    return assignments


def _variety(assignments: Sequence[Assignment]) -> tuple[int, int]:
    """How many different tasks and sites they have, counting up to `_HOPELESS`."""
    tasks = {each.task.template or each.task.task_id for each in assignments}
    sites = {each.task.site for each in assignments}
    return min(len(tasks), _HOPELESS), min(len(sites), _HOPELESS)


class Exam:
    """Assignments of one phase and version, of which the journal may hold some already."""

    def __init__(
        self,
        runner: Runner,
        assignments: Sequence[Assignment],
        play: Callable[[Assignment], Awaitable[Entry]] | None = None,
    ) -> None:
        """`play` fills a slot, if the runner alone is not to."""
        self._runner, self._all, self._play = runner, assignments, play or runner.fill
        self._phase, self._round = assignments[0].slot.phase, assignments[0].slot.round
        runner.journal.reopen_unscored(self._phase, self._round)  # they get another chance
        done = {entry.group: entry for entry in self._entries()}
        self.outstanding = [each for each in assignments if each.slot.group not in done]
        # For each site, an episode that was scored there. Its page shows whether the site is up.
        self._proven = {each.task.site: each for each in assignments if each.slot.group in done}
        self._watches: dict[str, asyncio.Task[bool | None]] = {}
        self._failed: list[Assignment] = []  # in a row
        self._variety = _variety(assignments)

    async def run(self, progress: Progress, at_once: int | None = None) -> None:
        runner, total = self._runner, len(self._all)
        progress.begin(self._phase, total - len(self.outstanding), total)
        room = asyncio.Semaphore(min(at_once or total, runner.settings.concurrency))

        async def one(assignment: Assignment) -> None:
            entry = await self._fill(assignment, running)
            room.release()
            progress.add_episode(entry)
            progress.done += 1
            self._note(assignment, entry)

        async with asyncio.TaskGroup() as running:
            while self.outstanding:
                await room.acquire()
                await runner.browsers.vacancy()
                await progress.unpaused.wait()
                running.create_task(one(self.outstanding.pop()))
                await asyncio.sleep(0)  # lets it queue for its page

    def result(self, version: int | None) -> Evaluation:
        entries = self._entries()
        if len(entries) != len(self._all):
            raise RunError(f"Only {len(entries)} of {len(self._all)} episodes are accounted for.")
        scored = [entry for entry in entries if entry.outcome == OUTCOME_SCORED]
        if 2 * sum(entry.malformed for entry in scored) > sum(entry.length for entry in scored):
            self._runner.warn(
                "Most replies in the evaluation meant no action, so it measures their format more "
                "than the policy's skill. Look at them in `surfrl view`, and check agent.mode."
            )
        result, episode = evaluation_of(entries, version), self._runner.journal.episode
        # A built-in page's partial reward counts as none with us, and is only in the record.
        rewarded = sum(entry.reward > 0 or episode(entry.id).last.reward > 0 for entry in scored)
        result.any_reward_rate = rewarded / len(scored) if scored else None
        return result

    def _entries(self) -> list[Entry]:
        return self._runner.journal.entries(self._phase, self._round)

    def _note(self, assignment: Assignment, entry: Entry) -> None:
        """Stops early if nothing works, but never for one faulty task or one dead site."""
        failed = self._failed
        if entry.outcome != OUTCOME_UNSCORED:
            self._proven[entry.site] = assignment
            failed.clear()
            return
        failed.append(assignment)
        total = len(self._all)
        if (
            len(failed) >= min(total, max(_HOPELESS, total // 10))
            and _variety(failed) == self._variety
        ):
            raise RunError(
                f"{len(failed)} episodes in a row got no score. "
                f"The last cause: {self._runner.last_failure}"
            )

    async def _fill(self, assignment: Assignment, running: asyncio.TaskGroup) -> Entry:
        """An episode that an outage failed is played again when the outage is over."""
        runner, endpoint = self._runner, Patience(self._runner.patience)
        entry, doubted = await self._play(assignment), False
        while runner.settings.retries and entry.cause in OUTAGES:
            if entry.cause == CAUSE_SITE:
                was_down = await self._watch(assignment, running)
                # A site that is up may have come back a moment ago, which earns one more try.
                if was_down is None or (doubted and not was_down):
                    break
                doubted = not was_down
            elif entry.cause == CAUSE_POLICY and self._proven:  # so its address is right
                runner.warn(f"The endpoint is away. Waiting up to {runner.patience:g} s for it.")
                if not await endpoint.pause():
                    raise UnreachableError(f"The endpoint stayed away: {runner.last_failure}")
            else:
                break
            runner.journal.reopen(assignment.slot)
            entry = await self._play(assignment)
        return entry

    async def _watch(self, failed: Assignment, running: asyncio.TaskGroup) -> bool | None:
        """The episodes that fail on one site share one watch. One that gave up stands."""
        watch = self._watches.get(site := failed.task.site)
        if watch is None or (watch.done() and watch.result() is not None):
            watch = self._watches[site] = running.create_task(self._await_site(failed))
        return await asyncio.shield(watch)

    async def _await_site(self, failed: Assignment) -> bool | None:
        """Whether the site was down before it answered; None if it is given up."""
        runner, site = self._runner, failed.task.site
        patience = Patience(runner.patience)
        while not await runner.opens(self._proven.get(site, failed)):
            others_work = len(self._proven) > (site in self._proven)
            if others_work and site not in self._proven:
                return None  # a list of many sites always has dead ones
            runner.warn(f"{site} is down. Waiting up to {runner.patience:g} s for it.")
            if not await patience.pause():
                if others_work:
                    return None
                raise UnreachableError(
                    f"{site} was down for {runner.patience:g} s (rpc.patience_seconds): "
                    f"{runner.last_failure}"
                )
        return patience.begun
