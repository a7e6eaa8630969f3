"""A search for successful episodes that needs no model and knows no particular task.

On each page it first does what its habits favour, and then walks at random among the likelier
actions. What a walk finds is shortened, and every success adds to the habits.
"""

import asyncio
import contextlib
import itertools
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from surfrl.agent.base import Agent, MalformedActionError
from surfrl.algorithms.advantages import SUCCESS
from surfrl.coordinator.collecting.cues import Option, Situation, Wording, action_again, target_of
from surfrl.coordinator.collecting.habits import Habits, first_weights
from surfrl.coordinator.collecting.scripts import ScriptedPlayer
from surfrl.coordinator.rollout.episodes import Assignment, Runner
from surfrl.coordinator.rollout.players import Turn
from surfrl.coordinator.rollout.seeds import derived_seed
from surfrl.errors import InputError
from surfrl.runs.journal import Entry, Slot
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.episode_pb2 import OUTCOME_SCORED, Episode, EpisodeStep

_HOPEFUL_AFTER = (0, 1, 3, 11, 31, 63)  # unsolved pages in a row; after others there are no walks
_IDLE_STEPS = 2  # in a row that change nothing, which end a walk
_REPEATS = 3  # walks that are like an earlier one, which show that a page has no more to offer
_OTHER_ACTIONS = 4  # drawn from all that the agent can do, beside the listed kinds
_WARMING = 0.04  # each failed walk adds this to the temperature of the next
_LISTED = (pb.ACTION_KIND_CLICK, pb.ACTION_KIND_TYPE, pb.ACTION_KIND_SCROLL, pb.ACTION_KIND_ANSWER)

Choice = tuple[tuple[str, ...], bytes]  # the replies so far, and an action
Script = Callable[[Turn], Awaitable[pb.Action | None]]


@dataclass
class _Experience:
    """Of one task or template. Its pages are searched in turn, so each learns from the last."""

    habits: Habits
    solved: int = 0
    unsolved: int = 0  # in a row
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def add(self, episode: Episode) -> None:
        if success := episode.reward >= SUCCESS:
            self.habits.learn(episode)
        self.habits.read(episode.instruction)
        self.solved += success
        self.unsolved = 0 if success else self.unsolved + 1


class Explorer:
    def __init__(self, runner: Runner, tries: int) -> None:
        """`tries` is the most random walks on one page."""
        self._runner, self._tries, shared = runner, tries, first_weights()
        self._tasks: dict[str, _Experience] = defaultdict(lambda: _Experience(Habits(shared)))
        for entry in sorted(runner.journal.entries("explore", 0), key=lambda entry: entry.id):
            if entry.outcome == OUTCOME_SCORED:
                self._tasks[entry.template or entry.task_id].add(runner.journal.episode(entry.id))

    async def fill(self, assignment: Assignment) -> Entry:
        """Searches one page. The slot gets the shortest success, or else the last try."""
        task = assignment.task
        experience = self._tasks[task.template or task.task_id]
        async with experience.turn:
            episode = await self._search(assignment, experience)
            if episode.outcome == OUTCOME_SCORED:
                experience.add(episode)
        return self._runner.journal.add_episode(
            assignment.slot, episode, task.site, task.level, 0, True, task.template
        )

    async def _search(self, assignment: Assignment, experience: _Experience) -> Episode:
        numbers, agent, habits = itertools.count(), self._runner.agent, experience.habits

        async def attempt(script: Script) -> Episode:
            slot = Slot("search", 0, assignment.slot.group, next(numbers))
            player = ScriptedPlayer(agent, script)
            entry = await self._runner.fill(replace(assignment, slot=slot, player=player))
            return self._runner.journal.episode(entry.id)

        walk = _Walk(agent, habits, random.Random(derived_seed("walk", assignment.page_seed)))
        walks = self._tries if experience.unsolved in _HOPEFUL_AFTER else 0
        if not (walks or experience.solved):
            return await attempt(_following([], agent))
        tried: set[tuple[str, ...]] = set()
        for number in range(1 + walks):
            walk.temperature = 1 + _WARMING * number if number else 0
            episode = await attempt(walk.choose)
            if episode.reward >= SUCCESS:
                if not number and experience.solved:  # by habit, which shortened successes made
                    return episode
                wording = habits.wording(episode.instruction)
                return await _shortened(episode, wording, agent, attempt)
            if episode.outcome != OUTCOME_SCORED and not episode.steps:
                break  # the page does not open
            walk.failed()
            tried.add(tuple(step.reply for step in episode.steps))
            if number + 1 - len(tried) >= _REPEATS:
                break
        return episode


async def _shortened(
    episode: Episode,
    wording: Wording,
    agent: Agent,
    attempt: Callable[[Script], Awaitable[Episode]],
) -> Episode:
    """Leaves out one action after another, for as long as the rest still succeeds."""
    index = 0
    while index < len(steps := _acting(episode)) and len(steps) > 1:
        if not _guides(wording, steps, index):
            shorter = await attempt(_following(steps[:index] + steps[index + 1 :], agent))
            if shorter.reward >= SUCCESS and len(shorter.steps) < len(episode.steps):
                episode = shorter
                continue
        index += 1
    return episode


def _acting(episode: Episode) -> list[EpisodeStep]:
    return [step for step in episode.steps if step.action.kind != pb.ACTION_KIND_ANSWER]


def _guides(wording: Wording, steps: Sequence[EpisodeStep], index: int) -> bool:
    """Whether the step opens the item that the instruction is about, or looks into one tab before
    another. The rest might succeed without it, but only by luck, and would teach a guess."""
    target, *following = map(target_of, steps[index : index + 2])
    if target is None or any(step.action == steps[index].action for step in steps[:index]):
        return False
    if target.role == "tab":
        return any(each and each.role == "tab" for each in following)
    mention = wording.mention(target)
    return mention is not None and mention.kind == "begun"


def _following(steps: Sequence[EpisodeStep], agent: Agent) -> Script:
    left = deque(steps)

    async def script(turn: Turn) -> pb.Action | None:
        nonlocal left
        if not turn.steps:  # also when the episode is run again
            left = deque(steps)
        while left:
            action = action_again(left.popleft(), turn.observation)
            if action is not None and _can_say(agent, action, turn.observation):
                return action
        return None

    return script


class _Walk:
    """Random actions on one page. It remembers its earlier walks, and turns away from them."""

    def __init__(self, agent: Agent, habits: Habits, rng: random.Random) -> None:
        self._agent, self._habits, self._rng = agent, habits, rng
        self._taken: Counter[Choice] = Counter()
        self._last: Choice | None = None
        self.temperature = 0.0

    def failed(self) -> None:
        """The last choice ended a walk in vain, so it is left for when no other remains."""
        if self._last:
            self._taken[self._last] += 10**6

    async def choose(self, turn: Turn) -> pb.Action | None:
        recent = [step.observation for step in turn.steps[-_IDLE_STEPS:]]
        if recent == [turn.observation] * _IDLE_STEPS:
            return None
        past, options = tuple(step.reply for step in turn.steps), list(self._options(turn))
        keys = [(past, each.action.SerializeToString() if each.action else b"") for each in options]
        # Gumbel noise orders the options as weighted draws without replacement.
        draws = [
            self._habits.score(option)
            - 2 * math.log1p(self._taken[key])
            - self.temperature * math.log(self._rng.expovariate(1))
            for option, key in zip(options, keys, strict=True)
        ]
        for index in sorted(range(len(options)), key=lambda index: -draws[index]):
            action = options[index].action
            if action is None or _can_say(self._agent, action, turn.observation):
                self._taken[keys[index]] += 1
                self._last = keys[index]
                return action
        return None

    def _options(self, turn: Turn) -> Iterator[Option]:
        page = turn.observation
        situation = Situation(self._habits.wording(turn.instruction), page, turn.steps)
        yield from situation.options()
        if turn.steps:
            yield situation.other(None)
        for _ in range(_OTHER_ACTIONS):
            with contextlib.suppress(MalformedActionError, InputError):
                action = self._agent.parse(self._agent.random_reply(page, self._rng), page)
                if action.kind not in _LISTED:
                    yield situation.other(action)


def _can_say(agent: Agent, action: pb.Action, page: pb.Observation) -> bool:
    try:
        agent.write(action, page)
    except MalformedActionError:
        return False
    return True
