"""Regular expressions of valid replies, in the syntax that Rust's regex and Python's re share."""

from surfrl.agent.tools import DIRECTIONS, Tool
from surfrl.config.agent import ActionName
from surfrl.v1.browsers_pb2 import Observation

MEMORY_FIELDS = ("Memory", "Progress", "Intention", "Action")
_COORDINATE = "(1000|[1-9][0-9]{0,2}|0)"


def reply_pattern(tool: Tool, observation: Observation, memory: bool, text_chars: int) -> str:
    """Matches finitely many replies, all of which parse. Marks are those on the page.

    The call has no <tool_call> tags. Qwen's tokenizers have a token for each, which llguidance
    treats as a control token: it offers that token for the tag's text, and then refuses it.
    """
    if tool.marks:
        target = f'"({"|".join(str(element.mark) for element in observation.elements)})"'
    else:
        target = rf"\[{_COORDINATE}, {_COORDINATE}\]"
    target = f', "{tool.target}": {target}'
    text = rf', "text": "([^"\\\x00-\x1f]|\\["\\n]){{0,{text_chars}}}"'
    aim = "" if tool.marks and not observation.elements else f"({target})?"
    arguments: dict[ActionName, str] = {
        "click": target,
        "hover": target,
        "type": f'{target}{text}(, "press_enter": false)?',
        "scroll": f'{aim}, "direction": "({"|".join(DIRECTIONS)})"',
        "wait": ', "time": [1-5]',
        "go_back": "",
        "navigate": rf', "url": "https?://[a-zA-Z0-9][!#-;=?-Z_a-z~]{{0,{text_chars - 1}}}"',
        "answer": text,
    }
    actions = "|".join(
        f'"{tool.spelling(each)}"{arguments[each]}' for each in tool.possible(observation)
    )
    # Without "<" and "{" a line cannot open a tool call of its own.
    lines = "".join(rf"{field}: [^<{{\x00-\x1f]{{1,{text_chars}}}\n" for field in MEMORY_FIELDS)
    call = rf'\{{"name": "{tool.name}", "arguments": \{{"action": ({actions})\}}\}}'
    return lines + call if memory else call
