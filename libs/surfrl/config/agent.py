"""How the policy is prompted, and how it acts."""

from typing import Literal

from surfrl.config.section import Section


class AgentConfig(Section):
    """The prompt and the actions."""

    mode: Literal["names", "marks", "coordinates"] = "marks"
    """How an action points: by an element's name, in a few tokens that suit small models; or in a
    tool call, by numbered mark or by coordinates."""
    grammar: bool = False
    """Whether sampling is held to valid actions."""
