"""From a reply to an action. Whatever is unclear is refused, in words that the policy can use."""

import json
import re
from typing import Any

from surfrl.agent.base import MalformedActionError
from surfrl.agent.tools import DIRECTIONS, MAX_WAIT_SECONDS, MOUSE_NAMES, SCALE, Tool
from surfrl.config.agent import ActionName
from surfrl.v1.browsers_pb2 import Action, ActionKind, Observation

MAX_TEXT_CHARS = 10_000
# Where a call's JSON starts. It has no tags under a grammar, or from a server that strips them.
_CALL = re.compile(r'<tool_call>\s*|(?=\{\s*"name"\s*:\s*"(computer_use|web_interaction)")')


def without_thinking(reply: str) -> str:
    """What follows the reasoning. A chat template may have put its opening tag in the prompt."""
    thought, closed, rest = reply.partition("</think>")
    if thought.lstrip().startswith("<think>"):
        return rest.strip()
    # Inside a JSON string the tag is text, and there no line break can follow it.
    if closed and (not _CALL.search(thought) or rest.startswith("\n")):
        return rest.strip()
    return reply


def parse_action(reply: str, observation: Observation, tool: Tool) -> Action:
    arguments = _arguments(without_thinking(reply), tool)
    name = _name(arguments.get("action"), observation, tool)
    action = Action(kind=ActionKind.Value(f"ACTION_KIND_{name.upper()}"))
    aimed = any(arguments.get(key) is not None for key in ("element_id", "coordinate"))
    if name in ("click", "hover") or (name in ("type", "scroll") and aimed):
        if tool.marks:
            action.mark = _mark(arguments.get("element_id"), observation)
        else:
            action.point.x, action.point.y = _point(arguments.get("coordinate"), observation)
    if name in ("type", "answer"):
        action.text = _text(arguments, "text")
    if name == "type":
        press_enter = arguments.get("press_enter", True)
        if not isinstance(press_enter, bool):
            raise MalformedActionError('"press_enter" must be true or false.')
        action.press_enter = press_enter
    elif name == "scroll":
        action.text = _direction(arguments)
    elif name == "wait":
        seconds = arguments.get("time", 1)
        if not _is_number(seconds) or not 0 <= seconds <= MAX_WAIT_SECONDS:
            raise MalformedActionError(f'"time" must be from 0 to {MAX_WAIT_SECONDS} seconds.')
        action.seconds = seconds
    elif name == "navigate":
        action.text = _url(_text(arguments, "url").strip())
    return action


def _arguments(reply: str, tool: Tool) -> dict[str, Any]:
    form = tool.form()
    if not (start := _CALL.search(reply)):
        raise MalformedActionError(f"The reply held no tool call. End it with {form}")
    body = reply[start.end() :]
    try:
        call, end = json.JSONDecoder(strict=False).raw_decode(body)
    except (ValueError, RecursionError):
        raise MalformedActionError(f"The tool call was not valid JSON. Write {form}") from None
    if _CALL.search(body, end):
        raise MalformedActionError("The reply held several tool calls. Make one at a time.")
    if not isinstance(call, dict) or not isinstance(arguments := call.get("arguments"), dict):
        raise MalformedActionError(f"The tool call had no arguments. Write {form}")
    if call.get("name") != tool.name:
        raise MalformedActionError(f'The only tool is "{tool.name}".')
    return arguments


def _name(written: object, observation: Observation, tool: Tool) -> ActionName:
    for name in (*tool.actions, *tool.possible(observation)):
        if written in (name, MOUSE_NAMES.get(name, name)):
            return name
    raise MalformedActionError(
        f'"action" must be one of: {", ".join(tool.spelling(each) for each in tool.actions)}.'
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _mark(written: object, observation: Observation) -> int:
    if isinstance(written, str) and re.fullmatch(r"[0-9]{1,9}", digits := written.strip(" []")):
        written = int(digits)
    if type(written) is not int:
        raise MalformedActionError('This action needs "element_id", the number of one element.')
    if all(element.mark != written for element in observation.elements):
        raise MalformedActionError('"element_id" was not the number of an element in view.')
    return written


def _point(written: object, observation: Observation) -> tuple[float, float]:
    if not (
        isinstance(written, list)
        and len(written) == 2
        and all(_is_number(each) and 0 <= each <= SCALE for each in written)
    ):
        raise MalformedActionError(
            f'This action needs "coordinate": [x, y], each from 0 to {SCALE}.'
        )
    width, height = observation.width, observation.height
    # The far edge itself lies outside the viewport.
    return min(written[0] * width / SCALE, width - 1), min(written[1] * height / SCALE, height - 1)


def _text(arguments: dict[str, Any], key: str) -> str:
    text = arguments.get(key)
    if type(text) is int:
        text = str(text)
    if not isinstance(text, str):
        raise MalformedActionError(f'This action needs "{key}", as a string.')
    if len(text) > MAX_TEXT_CHARS:
        raise MalformedActionError(f'"{key}" may have at most {MAX_TEXT_CHARS} characters.')
    if re.search("[\ud800-\udfff]", text):
        raise MalformedActionError(f'"{key}" held half of a surrogate pair.')
    return text


def _direction(arguments: dict[str, Any]) -> str:
    direction, pixels = arguments.get("direction"), arguments.get("pixels", 0)
    if isinstance(direction, str) and direction.lower() in DIRECTIONS:
        return direction.lower()
    # Qwen3-VL's own tool scrolls by a signed amount.
    if direction is None and _is_number(pixels) and (pixels > 0 or pixels < 0):
        return "up" if pixels > 0 else "down"
    raise MalformedActionError(f'"direction" must be one of: {", ".join(DIRECTIONS)}.')


def _url(text: str) -> str:
    if re.fullmatch(r"(?i)https?://[^\s/]\S*", text):
        return text
    if re.fullmatch(r"[\w-]+(\.[\w-]+)+(:\d+)?([/?#]\S*)?", text):
        return f"https://{text}"
    raise MalformedActionError('"url" must be a full address that starts with https:// or http://.')
