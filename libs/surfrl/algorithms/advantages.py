"""What each episode of a group is worth to the learner."""

import math
from collections.abc import Sequence

SUCCESS = 1.0
_EPSILON = 1e-5


def group_advantages(rewards: Sequence[float], scale: float) -> list[float]:
    """(R − mean) / (deviation + 1e-5) / scale, with the sample deviation.

    All zero if the rewards are equal, and never beyond √n / scale.
    """
    if not disagree(rewards):
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    deviation = math.sqrt(math.fsum((r - mean) ** 2 for r in rewards) / (len(rewards) - 1))
    return [(reward - mean) / (deviation + _EPSILON) / scale for reward in rewards]


def disagree(rewards: Sequence[float]) -> bool:
    """Whether the rewards differ by more than rounding."""
    return len(rewards) > 1 and max(rewards) - min(rewards) > 1e-9


def recency_weights(steps: int) -> list[float]:
    """For the last `steps` learner steps, oldest first: the square of the position."""
    return [float(position**2) for position in range(1, steps + 1)]
