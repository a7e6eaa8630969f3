"""The tool that the policy calls: its name, its actions and the schema that the prompt shows."""

import json
from dataclasses import dataclass

from surfrl.config.agent import ActionName, AgentConfig
from surfrl.v1.browsers_pb2 import Observation

SCALE = 1000  # coordinates run from 0 to this on both axes, whatever the screenshot's size
MAX_WAIT_SECONDS = 10
DIRECTIONS = ("up", "down", "left", "right")
TARGETED: tuple[ActionName, ...] = ("click", "hover", "type")

# Qwen3-VL was trained on these names for actions by coordinates.
MOUSE_NAMES: dict[ActionName, str] = {"click": "left_click", "hover": "mouse_move"}

_MEANINGS: dict[ActionName, str] = {
    "click": "click the target",
    "hover": "rest the mouse on the target",
    "type": "replace the target's content with `text`, then press Enter",
    "scroll": "scroll the page, or the target if you give one, in `direction`",
    "wait": "let `time` seconds pass",
    "go_back": "return to the previous page",
    "navigate": "open `url`",
    "answer": "end the task, with `text` as your answer",
}


@dataclass(frozen=True)
class Tool:
    marks: bool
    actions: tuple[ActionName, ...]
    tagged: bool  # whether calls are asked for in <tool_call> tags; a grammar cannot hold those

    @classmethod
    def from_config(cls, config: AgentConfig) -> "Tool":
        return cls(config.mode == "marks", tuple(dict.fromkeys(config.actions)), not config.grammar)

    @property
    def name(self) -> str:
        return "web_interaction" if self.marks else "computer_use"

    @property
    def target(self) -> str:
        """The argument that says where to act."""
        return "element_id" if self.marks else "coordinate"

    def spelling(self, action: ActionName) -> str:
        return action if self.marks else MOUSE_NAMES.get(action, action)

    def possible(self, observation: Observation) -> tuple[ActionName, ...]:
        """The actions that a page allows. Where that is none, the policy may wait."""
        if self.marks and not observation.elements:
            return tuple(each for each in self.actions if each not in TARGETED) or ("wait",)
        return self.actions

    def call(self, action: ActionName, **arguments: object) -> str:
        """A call, spaced as Qwen3-VL's chat template spaces it."""
        body = {"name": self.name, "arguments": {"action": self.spelling(action), **arguments}}
        return self.wrapped(json.dumps(body, ensure_ascii=False))

    def form(self) -> str:
        """The outline of a call, for prompts and corrections."""
        return self.wrapped(f'{{"name": "{self.name}", "arguments": {{"action": ...}}}}')

    def wrapped(self, call: str) -> str:
        return f"<tool_call>\n{call}\n</tool_call>" if self.tagged else call

    def schema(self) -> str:
        """The function's JSON schema, with only the arguments that the allowed actions take."""
        target: dict[str, object] = (
            {"type": "string", "description": "The target: the number that marks an element."}
            if self.marks
            else {"type": "array", "description": f"The target: [x, y], each from 0 to {SCALE}."}
        )
        takers: list[tuple[str, tuple[ActionName, ...], dict[str, object]]] = [
            (self.target, (*TARGETED, "scroll"), target),
            ("text", ("type", "answer"), {"type": "string"}),
            ("press_enter", ("type",), {"type": "boolean", "default": True}),
            ("direction", ("scroll",), {"type": "string", "enum": DIRECTIONS}),
            ("time", ("wait",), {"type": "number", "maximum": MAX_WAIT_SECONDS}),
            ("url", ("navigate",), {"type": "string"}),
        ]
        action = {
            "type": "string",
            "enum": [self.spelling(each) for each in self.actions],
            "description": " ".join(f"{self.spelling(a)}: {_MEANINGS[a]}." for a in self.actions),
        }
        properties = {name: kind for name, users, kind in takers if set(users) & set(self.actions)}
        function = {
            "name": self.name,
            "description": "Act on the web page.",
            "parameters": {
                "type": "object",
                "properties": {"action": action, **properties},
                "required": ["action"],
            },
        }
        return json.dumps({"type": "function", "function": function})
