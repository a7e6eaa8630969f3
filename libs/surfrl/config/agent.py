"""How the policy is prompted, and how it acts."""

from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import Field, JsonValue, field_validator, model_validator

from surfrl.config.section import Identity, IdentityCode, IdentityFile, Section

BasicAction = Literal["click", "hover", "type", "scroll", "wait", "go_back", "navigate", "answer"]
ActionName = Literal[
    BasicAction,
    "key",
    "double_click",
    "triple_click",
    "right_click",
    "click_at",
    "hover_at",
    "drag",
    "select_text",
    "upload",
    "new_tab",
    "switch_tab",
    "close_tab",
]


class AgentConfig(Section):
    """The prompt and the actions."""

    mode: IdentityCode[str] = "marks"
    """How an action points: `names`, by an element's name, in a few tokens that suit small models;
    `changes`, the same with a prompt that lists only what each step changed; `marks` or
    `coordinates`, in a tool call. Or your own agent, as `file.py:Class` or `module:Class`."""
    options: Identity[dict[str, JsonValue]] = {}  # noqa: RUF012 (pydantic copies it)
    """Settings of your own agent."""
    format: Identity[Literal["json", "xml", "fenced", "ui-tars"]] = "json"
    """How a tool call is written: `json` for Qwen3-VL, `xml` for Qwen3.5, `fenced` for Gemma 3 and
    other models without tool tokens, or `ui-tars`."""
    coordinates: Identity[Literal["thousandths", "pixels"]] = "thousandths"
    """What a position counts: thousandths of the window; or pixels of the screenshot as
    Qwen2.5-VL and UI-TARS-1.5 get it."""
    grammar: Identity[bool] = False
    """Whether sampling is held to valid actions."""
    actions: Identity[tuple[ActionName, ...]] = Field(default=get_args(BasicAction), min_length=1)
    """The actions that the policy may take, or `all`."""
    history: Identity[int] = Field(default=4, ge=0, le=1000)
    """The most earlier steps that the prompt shows."""
    history_stride: Identity[int] = Field(default=1, ge=1, le=1000)
    """How many of the oldest steps leave a full window at once. Between two such jumps each prompt
    extends the last, so the engine's prefix cache covers the history."""
    screenshots: Identity[bool] = True
    """Whether the prompt shows screenshots. Without them it has the page's text and elements."""
    page_chars: Identity[int] = Field(default=4000, ge=0, le=8000)
    """Without screenshots, the most characters of the page's text that a step shows."""
    layout: Identity[Literal["plain", "memory"]] = "plain"
    """What a reply holds: the tool call alone; or Memory, Progress, Intention and Action lines
    before it."""
    text_chars: Identity[int] = Field(default=200, ge=1, le=2000)
    """Under the grammar, the most characters of each typed text, URL, answer or memory line."""
    system_template: IdentityFile[Path | None] = None
    """A Jinja file that replaces the system prompt."""
    step_template: IdentityFile[Path | None] = None
    """A Jinja file that replaces the text beside each screenshot."""

    @field_validator("actions", mode="before")
    @classmethod
    def _all_actions(cls, value: object) -> object:
        return get_args(ActionName) if value in ("all", ["all"], ("all",)) else value

    @model_validator(mode="after")
    def _settings_take_effect(self) -> Self:
        by_names = self.mode in ("names", "changes")
        if by_names and (self.format, self.coordinates) != ("json", "thousandths"):
            raise ValueError(f"agent.mode={self.mode} takes no agent.format or agent.coordinates")
        if self.format == "ui-tars" and (self.mode == "marks" or self.layout != "plain"):
            raise ValueError("agent.format=ui-tars needs agent.mode=coordinates and layout=plain")
        if self.options and ":" not in self.mode:
            raise ValueError("agent.options is for an agent of your own, named in agent.mode")
        return self
