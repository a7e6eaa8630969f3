"""What the episode runner asks of an agent, and how the settings choose one."""

import abc
import inspect
import random
from collections.abc import Sequence

from surfrl.config.agent import AgentConfig
from surfrl.config.model import ModelConfig
from surfrl.config.plugins import load_named
from surfrl.errors import InputError
from surfrl.v1.browsers_pb2 import Action, Observation
from surfrl.v1.common_pb2 import Message
from surfrl.v1.episode_pb2 import EpisodeStep

AGENTS = {
    "names": "surfrl.agent.names:NamesAgent",
    "changes": "surfrl.agent.changes:ChangesAgent",
    "marks": "surfrl.agent.tool_agent:ToolAgent",
    "coordinates": "surfrl.agent.tool_agent:ToolAgent",
}


class MalformedActionError(Exception):
    """A reply that means no action. The policy is shown the message at its next step."""


class InexpressibleError(MalformedActionError):
    """An action that no reply of this agent means."""


class Agent(abc.ABC):
    """Turns pages into prompts and replies into actions. It keeps no state between calls."""

    marks = False
    """Whether its screenshots need numbered marks."""

    def __init__(self, config: AgentConfig, model: ModelConfig | None = None) -> None:
        self.config, self.model = config, model or ModelConfig()

    @abc.abstractmethod
    def messages(
        self, instruction: str, steps: Sequence[EpisodeStep], observation: Observation
    ) -> list[Message]:
        """An optional system turn, user and assistant pairs for the history, and a user turn.

        The prompt must still state the task after its oldest pairs are dropped.
        """

    @abc.abstractmethod
    def parse(self, reply: str, observation: Observation) -> Action:
        """The reply's action, in pixels. Raises MalformedActionError; it never makes one up."""

    def grammar(self, observation: Observation) -> str:
        """A regular expression that matches only replies that parse; empty for no constraint."""
        return ""

    def write(self, action: Action, observation: Observation) -> str:
        """The reply that means another policy's action, for cloning. Raises InexpressibleError."""
        raise InexpressibleError(f"{type(self).__name__} has no write method.")

    def random_reply(self, observation: Observation, rng: random.Random) -> str:
        """A reply that a policy acting at random would give."""
        raise InputError(f"The random policy needs a random_reply method in {self.config.mode}.")

    def read(self, reply: str, observation: Observation, truncated: bool = False) -> Action:
        """What `parse` gives, unless the length limit cut the reply short.

        A call in a cut reply may be one that the policy was only weighing up. The text cannot
        tell, since a chat template may have opened the reasoning in the prompt.
        """
        if truncated:
            raise MalformedActionError("The reply was cut off at the length limit. Be briefer.")
        return self.parse(reply, observation)


def make_agent(config: AgentConfig, model: ModelConfig) -> Agent:
    """The agent that `agent.mode` names."""
    kind = load_named(config.mode, AGENTS, "agent.mode")
    if not (inspect.isclass(kind) and issubclass(kind, Agent)):
        raise InputError(f"agent.mode: {config.mode} is no subclass of surfrl.agent.base.Agent.")
    try:
        agent: Agent = kind(config, model)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"agent.mode: {config.mode}(config, model) failed: {type(error).__name__}: {error}"
        ) from None
    if config.grammar and kind.grammar is Agent.grammar:
        raise InputError(f"agent.grammar=true needs a grammar method in {config.mode}.")
    return agent
