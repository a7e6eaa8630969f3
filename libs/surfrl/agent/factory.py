"""The agent that the settings describe."""

from surfrl.agent.base import Agent
from surfrl.agent.names import NamesAgent
from surfrl.agent.tool_agent import ToolAgent
from surfrl.config.agent import AgentConfig


def make_agent(config: AgentConfig) -> Agent:
    return NamesAgent(config) if config.mode == "names" else ToolAgent(config)
