"""Where batches come from, and how a journalled batch becomes the learner's examples."""

import asyncio
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from surfrl.agent.base import Agent
from surfrl.algorithms.base import Algorithm
from surfrl.runs.journal import Journal
from surfrl.v1.episode_pb2 import Episode
from surfrl.v1.learner_pb2 import Example, TaskImages

_EPISODES_AT_ONCE = 256  # then the episodes under way get a turn
_AIMS = 512  # screenshots, shared among the tasks


@dataclass(frozen=True)
class Gathered:
    """What a source says of one step's batch."""

    episodes: int = 0
    """The new episodes that the step accounts for."""
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    dead_end: str = ""
    """Why the run cannot advance after this step, if so."""


class BatchSource(Protocol):
    """Fills a stretch of learner steps: live rollout, or the episodes of a warm start."""

    last_step: int

    async def run(self) -> None:
        """Its work in the background, until it is cancelled."""

    async def gather(self, step: int) -> Gathered:
        """Returns once the step's batch is in the journal. A batch that is there never changes."""

    def waiting(self) -> list[int]:
        """The episodes that are ready for the step after the last that was gathered."""

    def served(self, version: int) -> None:
        """The replicas now sample with this version."""


def cloned_ids(journal: Journal) -> list[int]:
    """The episodes that the run's warm start clones."""
    return list(json.loads(journal.fact("cloned") or "[]"))


async def images_of(journal: Journal, episodes: Sequence[int]) -> set[str]:
    """The screenshots that the episodes' samples show."""
    images: set[str] = set()
    for count, episode in enumerate(map(journal.episode, episodes), 1):
        images.update(image for step in episode.steps for image in step.sample.images)
        if count % _EPISODES_AT_ONCE == 0:
            await asyncio.sleep(0)
    return images


@dataclass(frozen=True)
class Examples:
    """Reads batches from the journal, so that a step can be trained again after any crash."""

    journal: Journal
    algorithm: Algorithm
    agent: Agent
    cloning_steps: int

    async def of_step(self, step: int) -> tuple[list[Example], list[str]]:
        """The examples, and the trace context of each episode."""
        groups: dict[int, list[tuple[int, float]]] = defaultdict(list)
        for episode_id, advantage, group in self.journal.batch(step) or []:
            groups[group].append((episode_id, advantage))
        make = self._cloned if step <= self.cloning_steps else self._sampled
        examples: list[Example] = []
        traces: list[str] = []
        for group, members in groups.items():
            episodes = [self.journal.episode(episode_id) for episode_id, _ in members]
            examples += make(episodes, [advantage for _, advantage in members], group)
            traces += [episode.traceparent for episode in episodes]
            if len(traces) % _EPISODES_AT_ONCE < len(members):
                await asyncio.sleep(0)
        return examples, traces

    def aims(self) -> list[TaskImages]:
        """A sample of the screenshots that the warm start clones."""
        cloned = cloned_ids(self.journal)
        tasks: dict[str, dict[str, None]] = defaultdict(dict)
        for episode_id in random.Random(0).sample(cloned, min(len(cloned), _AIMS)):
            episode = self.journal.episode(episode_id)
            parts = (part for step in episode.steps for turn in step.prompt for part in turn.parts)
            shown = dict.fromkeys(part.image for part in parts if part.image)
            tasks[episode.task_id.partition("#")[0]] |= shown  # a template is one task
        most = max(2, _AIMS // max(1, len(tasks)))
        return [TaskImages(images=list(own)[:most]) for own in tasks.values() if len(own) > 1]

    def _sampled(
        self, episodes: list[Episode], advantages: list[float], group: int
    ) -> Iterator[Example]:
        credits = self.algorithm.step_advantages(episodes, advantages)
        for episode, credit in zip(episodes, credits, strict=True):
            for step, advantage in zip(episode.steps, credit, strict=True):
                if advantage is not None:
                    yield Example(sample=step.sample, advantage=advantage, group=group)

    def _cloned(
        self, episodes: list[Episode], weights: list[float], group: int
    ) -> Iterator[Example]:
        for episode, weight in zip(episodes, weights, strict=True):
            yield from cloned_examples(episode, self.agent, weight, group)


def cloned_examples(episode: Episode, agent: Agent, weight: float, group: int) -> Iterator[Example]:
    """Another policy's steps, which are already in this agent's words."""
    for step in episode.steps:
        yield Example(
            prompt=step.prompt,
            reply=step.reply,
            grammar=agent.grammar(step.observation) if step.HasField("observation") else "",
            advantage=weight,
            group=group,
        )
