"""What the episode runner asks of an agent."""

import random
from collections.abc import Sequence
from typing import Protocol

from surfrl.v1.browsers_pb2 import Action, Observation
from surfrl.v1.common_pb2 import Message
from surfrl.v1.episode_pb2 import EpisodeStep


class MalformedActionError(Exception):
    """A reply that means no action. The policy is shown the message at its next step."""


class Agent(Protocol):
    """Turns pages into prompts and replies into actions. It keeps no state between calls."""

    marks: bool
    """Whether its screenshots need numbered marks."""

    def messages(
        self, instruction: str, steps: Sequence[EpisodeStep], observation: Observation
    ) -> list[Message]:
        """An optional system turn, user and assistant pairs for the history, and a user turn.

        The prompt must still state the task after its oldest pairs are dropped.
        """

    def grammar(self, observation: Observation) -> str:
        """A regular expression that matches only replies that parse; empty for no constraint."""

    def parse(self, reply: str, observation: Observation) -> Action:
        """The reply's action, in pixels. Raises MalformedActionError; it never makes one up."""

    def random_reply(self, observation: Observation, rng: random.Random) -> str:
        """A reply that a policy acting at random would give."""
