"""The first learner steps of a run, which clone successful episodes."""

import asyncio
import json
import math
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from surfrl.agent.base import Agent, MalformedActionError
from surfrl.agent.marks import draw_marks
from surfrl.algorithms.advantages import SUCCESS
from surfrl.config.schema import Config
from surfrl.config.training import SCRIPTED_POLICIES, WarmStartConfig
from surfrl.coordinator.batches import Gathered, cloned_ids
from surfrl.coordinator.collecting.collection import collect
from surfrl.coordinator.progress import Progress
from surfrl.coordinator.rollout.episodes import Runner
from surfrl.coordinator.rollout.groups import metrics_of
from surfrl.coordinator.rollout.seeds import derived_seed
from surfrl.errors import InputError
from surfrl.runs.datasets import Lesson, dataset_path, read_successes
from surfrl.runs.journal import Journal, Slot
from surfrl.store.client import Store
from surfrl.store.digests import digest_of
from surfrl.tasks.task import Task
from surfrl.v1.episode_pb2 import Episode, EpisodeStep


class WarmStart:
    """The source of batches that passes over the episodes which `prepare` has chosen."""

    def __init__(self, journal: Journal, settings: WarmStartConfig, seed: int) -> None:
        self._journal, self._settings, self._seed = journal, settings, seed
        self._episodes = cloned_ids(journal)
        self._steps_per_epoch = math.ceil(len(self._episodes) / settings.batch_size)
        self.last_step = settings.epochs * self._steps_per_epoch

    async def run(self) -> None:
        """Its episodes are all there."""

    def waiting(self) -> list[int]:
        return []

    def served(self, version: int) -> None:
        """It samples nothing."""

    async def gather(self, step: int) -> Gathered:
        if self._journal.batch(step) is None:
            epoch, place = divmod(step - 1, self._steps_per_epoch)
            order = list(self._episodes)
            random.Random(derived_seed("clone", self._seed, epoch)).shuffle(order)
            batch = [(episode, 1.0, episode) for episode in order[place :: self._steps_per_epoch]]
            self._journal.add_batch(step, batch, {})
        return Gathered(metrics=metrics_of([], step))


async def prepare(
    config: Config, tasks: Sequence[Task], runner: Runner, store: Store, progress: Progress
) -> int:
    """Puts the successes of `warm_start.episodes` into the run's own journal and store, so that a
    resume needs their sources no more. Gives the number of learner steps that clone them."""
    journal, chosen = runner.journal, []
    if journal.fact("cloned") is None and config.warm_start.sources:
        for number, source in enumerate(config.warm_start.sources):
            if source in SCRIPTED_POLICIES:
                entries = await collect(config, source, tasks, runner, progress)
                found = [entry.id for entry in entries if entry.reward >= SUCCESS and entry.length]
            else:
                found = await _import(dataset_path(source), number, runner, store)
            if not found:
                runner.warn(f"warm_start.episodes: {source} gave no success to clone.")
            chosen += found
        if not chosen:
            raise InputError("warm_start.episodes gave no success that this agent can clone.")
        steps = config.warm_start.epochs * math.ceil(len(chosen) / config.warm_start.batch_size)
        journal.set_facts(cloned=json.dumps(chosen), cloning_steps=str(steps))
    return int(journal.fact("cloning_steps") or 0)


async def _import(path: Path, number: int, runner: Runner, store: Store) -> list[int]:
    journal, ids = runner.journal, []
    notes: Counter[str] = Counter()
    for index, lesson in enumerate(read_successes(path)):
        try:
            episode = await asyncio.to_thread(in_own_words, lesson, runner.agent, notes)
        except MalformedActionError:
            notes["are left out, since this agent cannot say one of their actions"] += 1
            continue
        shown = {part.image for s in episode.steps for turn in s.prompt for part in turn.parts}
        shown |= {step.observation.screenshot for step in episode.steps}
        for digest in shown & lesson.images.keys():
            await store.put_blob(runner.run, lesson.images[digest])
        journal.reopen(slot := Slot("warm_start", number, index, 0))  # if a stop cut this short
        ids.append(journal.add_episode(slot, episode, "", "", 0, True).id)
    for note, count in notes.items():
        runner.warn(f"warm_start.episodes: {count} successes in {path} {note}.")
    return ids


def in_own_words(lesson: Lesson, agent: Agent, notes: Counter[str]) -> Episode:
    """The episode with the prompts that this agent would have got, and the replies that it would
    have given. Raises MalformedActionError if it cannot say an action."""
    source = lesson.episode
    if lesson.held_out:
        notes["are from an evaluation, so cloning them inflates that evaluation"] += 1
    if not all(step.HasField("observation") for step in source.steps):
        notes["lack their pages or some steps, so their messages are cloned as they are"] += 1
        return source
    if lesson.marked and not agent.marks and agent.config.screenshots:
        notes["show marks, which this agent's screenshots will not"] += 1
    steps: list[EpisodeStep] = []
    for original in source.steps:
        if original.HasField("action"):  # a malformed reply changed nothing, and teaches nothing
            step = EpisodeStep(observation=original.observation)
            page = step.observation
            if agent.marks and not lesson.marked:
                drawn = draw_marks(lesson.images[page.screenshot], page.elements)
                page.screenshot = digest_of(drawn)
                lesson.images[page.screenshot] = drawn
            step.prompt.extend(agent.messages(source.instruction, steps, page))
            step.reply = agent.write(original.action, page)
            step.action.CopyFrom(agent.read(step.reply, page))
            steps.append(step)
    episode = Episode()
    episode.CopyFrom(source)
    del episode.steps[:]
    episode.steps.extend(steps)
    return episode
