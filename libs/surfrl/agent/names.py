"""The agent for small models: a short prompt, and a reply that is just an element's name."""

import random
import re
from collections.abc import Iterator, Sequence

from surfrl.agent.base import MalformedActionError
from surfrl.config.agent import AgentConfig
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.common_pb2 import Message, Part
from surfrl.v1.episode_pb2 import EpisodeStep

_MAX_NAME = 40
_RESERVED = re.compile(r"[:,<>\x00-\x1f]")
_FIELDS = ("textbox", "searchbox", "combobox", "spinbutton")
# For each action without an element: how it is written, its kind, and what follows it.
_COMMANDS = {
    "scroll": ("/scroll", pb.ACTION_KIND_SCROLL, "up|down"),
    "go_back": ("/back", pb.ACTION_KIND_GO_BACK, ""),
    "wait": ("/wait", pb.ACTION_KIND_WAIT, ""),
    "navigate": ("/open", pb.ACTION_KIND_NAVIGATE, "URL"),
    "answer": ("/answer", pb.ACTION_KIND_ANSWER, "TEXT"),
}


class NamesAgent:
    """`Submit` clicks that element, `Search: shoes` types into it, and `/back` is a command."""

    marks = False

    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._commands = [_COMMANDS[name] for name in config.actions if name in _COMMANDS]

    def messages(
        self, instruction: str, steps: Sequence[EpisodeStep], observation: pb.Observation
    ) -> list[Message]:
        listed = (
            f"{name} ({element.value})" if element.value else name
            for name, element in _named(observation)
        )
        lines = [f"Elements: {', '.join(listed)}", f"Task: {instruction}"]
        if recent := steps[max(0, len(steps) - self._config.history) :]:
            lines.append(f"Done so far: {', '.join(step.reply.strip() for step in recent)}")
        if notice := (steps and steps[-1].error) or observation.notice:
            lines.append(f"Note: {notice}")
        others = [f"{word} {rest}".strip() for word, _, rest in self._commands]
        others = ["NAME: TEXT to type"] * ("type" in self._config.actions) + others
        lines.append("Name the element to click next.")
        if others:
            lines.append(f"Or write: {', '.join(others)}")
        image = [Part(image=observation.screenshot)] if self._config.screenshots else []
        return [Message(role="user", parts=[*image, Part(text="\n".join(lines))])]

    def grammar(self, observation: pb.Observation) -> str:
        if not self._config.grammar:
            return ""
        # Without "<", free text cannot spell one of a model's added tokens.
        text = rf"[!-;=-~][ -;=-~]{{0,{self._config.text_chars - 1}}}"
        options = [
            _escaped(start) + (text if open_ended else "")
            for start, open_ended in self._options(observation)
        ]
        # Some chat templates leave the space before a reply to the model.
        return f" ?({'|'.join(options)})" if options else ""

    def parse(self, reply: str, observation: pb.Observation) -> pb.Action:
        reply = reply.strip()
        first, _, rest = reply.partition(" ")
        for word, kind, argument in self._commands:
            fits = rest in argument.split("|") or (argument.isupper() and rest.strip())
            if first == word and fits:
                return pb.Action(kind=kind, text=rest.strip(), seconds=word == "/wait")
        name, colon, text = reply.partition(":")
        mark = next((each.mark for known, each in _named(observation) if known == name), None)
        if mark is not None and not colon and "click" in self._config.actions:
            return pb.Action(kind=pb.ACTION_KIND_CLICK, mark=mark)
        if mark is not None and colon and "type" in self._config.actions:
            return pb.Action(kind=pb.ACTION_KIND_TYPE, mark=mark, text=text.strip())
        raise MalformedActionError("Your reply named no element. Write one name exactly as listed.")

    def random_reply(self, observation: pb.Observation, rng: random.Random) -> str:
        start, open_ended = rng.choice(self._options(observation) or [("", False)])
        return start + ("text" if open_ended else "")

    def _options(self, observation: pb.Observation) -> list[tuple[str, bool]]:
        """How each valid reply starts, and whether free text follows."""
        options = []
        for name, element in _named(observation):
            if "click" in self._config.actions:
                options.append((name, False))
            if "type" in self._config.actions and element.role in _FIELDS:
                options.append((f"{name}: ", True))
        for word, _, argument in self._commands:
            if argument.isupper():
                options.append((f"{word} ", True))
            else:
                options += [(f"{word} {each}".strip(), False) for each in argument.split("|")]
        return options


def _named(observation: pb.Observation) -> Iterator[tuple[str, pb.Element]]:
    """The elements under distinct names, free of the characters that replies give a meaning."""
    named: set[str] = set()
    counts: dict[str, int] = {}
    for element in observation.elements:
        words = " ".join(_RESERVED.sub(" ", element.name).split())
        stem = name = words.lstrip("/ ")[:_MAX_NAME].strip() or element.role or "element"
        while name in named:
            counts[stem] = counts.get(stem, 1) + 1
            name = f"{stem} {counts[stem]}"
        named.add(name)
        yield name, element


def _escaped(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", text)
