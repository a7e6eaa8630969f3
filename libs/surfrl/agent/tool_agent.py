"""The agent that acts by tool calls, in the format of Qwen3-VL and WebGym."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass

from surfrl.agent.grammar import MEMORY_FIELDS, reply_pattern
from surfrl.agent.parsing import parse_action, without_thinking
from surfrl.agent.prompts import TEMPLATES, PromptTemplate
from surfrl.agent.tools import DIRECTIONS, SCALE, TARGETED, Tool
from surfrl.config.agent import AgentConfig
from surfrl.v1.browsers_pb2 import Action, ActionKind, Element, Observation
from surfrl.v1.common_pb2 import Message, Part
from surfrl.v1.episode_pb2 import EpisodeStep

_EARLIER_STEPS = 10  # how many steps before the window are listed, a line each
_COMMON = ("instruction", "marks", "screenshots", "layout", "actions")
_SYSTEM = (*_COMMON, "tool", "call", "earlier")
_STEP = (*_COMMON, "step", "url", "title", "notice", "error", "unchanged", "elements")


@dataclass(frozen=True)
class ShownElement:
    """An element as templates get it. `x` and `y` are its centre, from 0 to 1000."""

    mark: int
    role: str
    name: str
    value: str
    x: int
    y: int


class ToolAgent:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._tool = Tool.from_config(config)
        self._schema = self._tool.schema()
        self.marks = self._tool.marks and config.screenshots
        self._system = PromptTemplate(config.system_template or TEMPLATES / "system.jinja", _SYSTEM)
        self._step = PromptTemplate(config.step_template or TEMPLATES / "step.jinja", _STEP)
        # A fault in a template shows now, and not after the services have started.
        page = Observation(width=1, height=1, elements=[Element(mark=1)], notice="notice")
        self.messages("task", [EpisodeStep(observation=page, error="error")], page)

    def messages(
        self, instruction: str, steps: Sequence[EpisodeStep], observation: Observation
    ) -> list[Message]:
        start = window_start(len(steps), self._config.history, self._config.history_stride)
        common = {
            "instruction": instruction,
            "marks": self._tool.marks,
            "screenshots": self._config.screenshots,
            "layout": self._config.layout,
            "actions": self._tool.actions,
        }
        earlier = [
            f"{index + 1}. {self._summary(steps[index])}"
            for index in range(max(0, start - _EARLIER_STEPS), start)
        ]
        system = self._system.render(
            **common, tool=self._schema, call=self._tool.form(), earlier=earlier
        )
        turns = [Message(role="system", parts=[Part(text=system)])] if system else []
        for index in range(start, len(steps)):
            turns.append(self._user_turn(common, steps, index, steps[index].observation))
            reply = without_thinking(steps[index].reply)
            turns.append(Message(role="assistant", parts=[Part(text=reply)]))
        return [*turns, self._user_turn(common, steps, len(steps), observation)]

    def grammar(self, observation: Observation) -> str:
        if not self._config.grammar:
            return ""
        memory = self._config.layout == "memory"
        return reply_pattern(self._tool, observation, memory, self._config.text_chars)

    def parse(self, reply: str, observation: Observation) -> Action:
        return parse_action(reply, observation, self._tool)

    def random_reply(self, observation: Observation, rng: random.Random) -> str:
        action = rng.choice(self._tool.possible(observation))
        arguments: dict[str, object] = {}
        if action in TARGETED:
            arguments[self._tool.target] = (
                str(rng.choice(observation.elements).mark)
                if self._tool.marks
                else [rng.randint(0, SCALE), rng.randint(0, SCALE)]
            )
        if action in ("type", "answer"):
            words = [word for element in observation.elements for word in element.name.split()]
            arguments["text"] = rng.choice(words or ["none"])[: self._config.text_chars]
        elif action == "scroll":
            arguments["direction"] = rng.choice(DIRECTIONS)
        elif action == "wait":
            arguments["time"] = 1
        elif action == "navigate":
            # It reloads, since a random address would be a stranger's.
            arguments["url"] = observation.url
        notes = "".join(f"{field}: -\n" for field in MEMORY_FIELDS)
        return notes * (self._config.layout == "memory") + self._tool.call(action, **arguments)

    def _user_turn(
        self, common: dict[str, object], steps: Sequence[EpisodeStep], index: int, page: Observation
    ) -> Message:
        """The same turn whether it is the newest or in the history, so that prefixes repeat."""
        before = steps[index - 1] if index else None
        text = self._step.render(
            **common,
            step=index + 1,
            url=_line(page.url, 300),
            title=_line(page.title, 200),
            notice=_line(page.notice, 500),
            error=before.error if before else "",
            unchanged=before is not None and _same_page(before.observation, page),
            elements=[_shown(element, page) for element in page.elements],
        )
        parts = [Part(image=page.screenshot)] if self._config.screenshots else []
        return Message(role="user", parts=[*parts, Part(text=text)])

    def _summary(self, step: EpisodeStep) -> str:
        if not step.HasField("action"):
            return "(no valid action)"
        action = step.action
        words = [ActionKind.Name(action.kind).removeprefix("ACTION_KIND_").lower()]
        if action.HasField("mark"):
            words.append(f"[{action.mark}]")
        elif action.HasField("point"):
            words.append(str(list(_scaled(action.point.x, action.point.y, step.observation))))
        if action.text:
            words.append(json.dumps(_line(action.text, 80), ensure_ascii=False))
        return " ".join(words)


def window_start(steps: int, history: int, stride: int) -> int:
    """The index of the oldest step in view. It moves `stride` steps at a time."""
    stride = min(stride, history + 1)
    return max(0, -((history - steps) // stride) * stride)


def _same_page(before: Observation, after: Observation) -> bool:
    return (before.screenshot, before.url) == (after.screenshot, after.url)


def _line(text: str, limit: int) -> str:
    """Page text on one line, so that it cannot pose as another line of the prompt."""
    return " ".join(text[: 2 * limit].split())[:limit]


def _scaled(x: float, y: float, page: Observation) -> tuple[int, int]:
    across, down = x * SCALE / max(page.width, 1), y * SCALE / max(page.height, 1)
    return min(max(round(across), 0), SCALE), min(max(round(down), 0), SCALE)


def _shown(element: Element, page: Observation) -> ShownElement:
    x, y = _scaled(element.x + element.width / 2, element.y + element.height / 2, page)
    name, value = _line(element.name, 100), _line(element.value, 100)
    return ShownElement(element.mark, _line(element.role, 30), name, value, x, y)
