"""What a search has learned from its successes: a weight for each cue.

An option's chance is the softmax of its cues' summed weights. A success moves the weights towards
its own actions, mostly for its task and a little for all tasks.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from surfrl.coordinator.collecting.cues import Cue, Option, Situation, Wording, action_of, words_of
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.episode_pb2 import Episode, EpisodeStep

_OWN_RATE, _SHARED_RATE, _PASSES = 0.3, 0.01, 2
_USUAL_SHARE = 0.6  # of a task's instructions, which a word must be in to count as usual
# Before any success: do what the instruction asks, in its order, and fill fields before moving on.
_FIRST_WEIGHTS: dict[Cue, float] = {
    ("click", "mentioned", "quoted", True): 3,
    ("click", "mentioned", "named", True): 2,
    ("click", "mentioned", "named", False): 1.5,
    ("click", "mentioned", "alike", True): 2,
    ("click", "mentioned", "alike", False): 1.5,
    ("click", "mentioned", "begun", True): 2,
    ("click", "mentioned", "holding", True): 3,
    ("click", "role", "button"): 0.7,
    ("click", "role", "checkbox"): -0.7,
    ("click", "role", "scrollarea"): -2,
    ("click", "role", "textbox"): -1,
    ("click", "asked first"): 1,
    ("click", "passing over", True): -0.5,
    ("click", "passing over", False): -1,
    ("click", "leaving empty", "button"): -2.5,
    ("click", "counted", True): 4,
    ("click", "counted", False): 1,
    ("click", "quotation is role", True): 4,
    ("click", "next", "tab"): 2,
    ("click", "new"): 1,
    ("click", "used"): -3,
    ("type", "quotation"): 2,
    ("type", "varying"): 1,
    ("type", "value"): -0.5,
    ("type", "partly varying"): -1,
    ("type", "usual"): -5,
    ("type", "unquoted"): -3,
    ("type", "trailing"): -1.5,
    ("type", "counted", True): 2,
    ("type", "counted value"): 2,
    ("type", "empty"): 1.5,
    ("type", "spent"): -2.5,
    ("type", "leaving empty", "textbox"): -1.5,
    ("type", "used"): -5,
    ("type", "a button's name"): -3,
    ("scroll", "up"): -1,
    ("scroll", True): 1.5,
    ("scroll", False): -4,
    ("other",): -1.5,
    ("stop", True): -3,
    ("stop", False): -1,
}


def first_weights() -> defaultdict[Cue, float]:
    return defaultdict(float, _FIRST_WEIGHTS)


class Habits:
    """Of one task."""

    def __init__(self, shared: defaultdict[Cue, float]) -> None:
        self._shared = shared
        self._own: defaultdict[Cue, float] = defaultdict(float)
        self._instructions = 0
        self._words: Counter[str] = Counter()  # by the instructions that have each

    def wording(self, instruction: str) -> Wording:
        if not self._instructions:
            return Wording(instruction, None)
        least = _USUAL_SHARE * (self._instructions + 1)
        return Wording(
            instruction, {w for w in words_of(instruction) if self._words[w] + 1 >= least}
        )

    def score(self, option: Option) -> float:
        return sum(self._own.get(cue, 0) + self._shared.get(cue, 0) for cue in option.cues)

    def read(self, instruction: str) -> None:
        self._instructions += 1
        self._words.update(set(words_of(instruction)))

    def learn(self, success: Episode) -> None:
        wording, steps = self.wording(success.instruction), success.steps
        choices = [_choice(wording, steps[:n], step) for n, step in enumerate(steps)]
        for taken, options in choices * _PASSES:
            scores = [self.score(option) for option in options]
            best = max(scores)
            odds = [math.exp(score - best) for score in scores]
            total = sum(odds)
            for option, odd in zip(options, odds, strict=True):
                if abs(error := (option is taken) - odd / total) > 1e-3:
                    for cue in option.cues:
                        self._own[cue] += _OWN_RATE * error
                        self._shared[cue] += _SHARED_RATE * error


def _choice(
    wording: Wording, before: Sequence[EpisodeStep], step: EpisodeStep
) -> tuple[Option, list[Option]]:
    """The option that a step took, and all that it had."""
    situation = Situation(wording, step.observation, before)
    options = [*situation.options(), situation.other(None)]
    action = action_of(step)
    wanted = None if action.kind == pb.ACTION_KIND_ANSWER else action
    if (taken := next((each for each in options if each.action == wanted), None)) is None:
        options.append(taken := situation.other(wanted))
    return taken, options
