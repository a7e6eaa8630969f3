"""The agent for small models: a short prompt, and a reply that is just an element's name."""

import contextlib
import random
import re
from collections.abc import Iterator, Sequence

from surfrl.agent import actions, keys
from surfrl.agent.actions import DIRECTIONS, THOUSAND, Grid, any_of, escaped, one_line
from surfrl.agent.base import Agent, InexpressibleError, MalformedActionError
from surfrl.config.agent import ActionName
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.common_pb2 import Message, Part
from surfrl.v1.episode_pb2 import EpisodeStep

_MAX_NAME = 40
_WELL_WITHIN = 0.45  # of an element's size, from its centre
_RESERVED = re.compile(r"[:,<>\x00-\x1f]")
FIELDS = ("textbox", "searchbox", "combobox", "spinbutton", "slider")
_ENTER = " /enter"  # after typed text
# How each action is written. The prompt shows the first way.
_FORMS: dict[ActionName, tuple[str, ...]] = {
    "click": ("NAME",),
    "type": ("FIELD: TEXT",),
    "hover": ("/hover NAME",),
    "scroll": ("/scroll WAY", "/scroll WAY NAME"),
    "wait": ("/wait",),
    "go_back": ("/back",),
    "navigate": ("/open URL",),
    "answer": ("/answer TEXT",),
    "key": ("/key KEYS",),
    "double_click": ("/double NAME",),
    "triple_click": ("/triple NAME",),
    "right_click": ("/right NAME",),
    "click_at": ("/click X,Y",),
    "hover_at": ("/hover X,Y",),
    "drag": ("/drag FROM > TO",),
    "select_text": ("/select TEXT", "/within FIELD: TEXT"),
    "upload": ("/upload NAME: FILE",),
    "new_tab": ("/newtab URL",),
    "switch_tab": ("/tab NUMBER",),
    "close_tab": ("/closetab",),
}
_KEYBOARD_FORMS: dict[ActionName, str] = {"click": "/hold HELD NAME", "type": "/type TEXT"}
_SHOWN = {"FIELD: TEXT": "NAME: TEXT to type", "/scroll WAY": "/scroll up|down|left|right"}
# The blanks of a form, and what a reply may have in each. No name holds ":", "," or ">".
_BLANKS = {
    "NAME": r"[^:,>]+",
    "FIELD": r"[^:,>]+",
    "X,Y": r"\d{1,4}, ?\d{1,4}",
    "FROM": r"[^:>]+",
    "TO": r"[^:]+",
    "WAY": "|".join(DIRECTIONS),
    "HELD": r"\S+",
    "NUMBER": r"[1-9]\d?",
    **dict.fromkeys(("TEXT", "URL", "KEYS", "FILE"), r".*"),
}
_BLANK = re.compile(f"({'|'.join(_BLANKS)})")


class NamesAgent(Agent):
    """`Submit` clicks that element, `Search: shoes` types into it, and `/back` is a command."""

    def messages(
        self, instruction: str, steps: Sequence[EpisodeStep], observation: pb.Observation
    ) -> list[Message]:
        config = self.config
        listed = (with_value(*each) for each in named_elements(observation).items())
        lines = [*self._text(observation), f"Elements: {', '.join(listed)}", f"Task: {instruction}"]
        lines += self._beside(observation)
        if recent := steps[max(0, len(steps) - config.history) :]:
            lines.append(f"Done so far: {', '.join(step.reply.strip() for step in recent)}")
        if notice := (steps and steps[-1].error) or observation.notice:
            lines.append(f"Note: {notice}")
        lines += self._asking(observation)
        image = [Part(image=observation.screenshot)] if config.screenshots else []
        return [Message(role="user", parts=[*image, Part(text="\n".join(lines))])]

    def grammar(self, observation: pb.Observation) -> str:
        if not self.config.grammar:
            return ""
        blanks = self._blank_patterns(observation)
        forms = [form for _, form in self._offered(observation)]
        options = [_fill(form, blanks) for form in forms if not form.endswith("NAME")]
        # The forms that end in a name share one list of the names, which can be long.
        starts = [_fill(f.removesuffix("NAME"), blanks) for f in forms if f.endswith("NAME")]
        if starts:
            start = any_of([each for each in starts if each]) + "?" * ("" in starts)
            options.append((start if any(starts) else "") + blanks["NAME"])
        # Some chat templates leave the space before a reply to the model.
        return f" ?{any_of(options)}" if options else ""

    def parse(self, reply: str, observation: pb.Observation) -> pb.Action:
        for name, form in self._forms(observation):
            # A field is emptied by its name and a colon alone.
            loose = _BLANK.sub(lambda blank: f"({_BLANKS[blank[0]]})", form.replace(": ", ": ?"))
            if match := re.fullmatch(loose, reply.strip(), re.DOTALL):
                blanks = dict(zip(_BLANK.findall(form), match.groups(), strict=True))
                with contextlib.suppress(ValueError):
                    return _action(name, blanks, observation)
        raise MalformedActionError("Your reply named no element. Write one name exactly as listed.")

    def write(self, action: pb.Action, observation: pb.Observation) -> str:
        aimed = actions.by_marks(action, observation, self.config.actions)
        reply = self._reply_for(aimed, observation)
        if not reply and action.WhichOneof("target"):  # a position, where no name will do
            reply = self._reply_for(_by_round_point(action, observation), observation)
        if not reply:
            raise InexpressibleError("No reply by names means that action.")
        return reply

    def random_reply(self, observation: pb.Observation, rng: random.Random) -> str:
        """Each element is as likely as each command."""
        named = named_elements(observation)
        names = {"NAME": list(named), "FIELD": _fields(named)}
        choices = [
            (form, name)
            for _, form in self._offered(observation)
            for name in names.get(form.partition(":")[0], [""])
        ]
        form, name = rng.choice(choices or [("", "")])
        places = [f"{rng.randint(0, THOUSAND)},{rng.randint(0, THOUSAND)}" for _ in range(3)]
        blanks = {blank: name or rng.choice(some or [""]) for blank, some in names.items()}
        blanks |= dict(zip(("X,Y", "FROM", "TO"), places, strict=True))
        blanks |= {"TEXT": "text", "URL": observation.url or "-", "HELD": "Control", "NUMBER": "1"}
        blanks |= {"WAY": rng.choice(DIRECTIONS), "KEYS": rng.choice(["Enter", "Tab", "ArrowDown"])}
        return _fill(form, blanks | {"FILE": rng.choice(list(observation.files) or [""])})

    def _reply_for(self, action: pb.Action, page: pb.Observation) -> str | None:
        for name, form in self._forms(page):
            if actions.kind_of(name) != action.kind:
                continue
            with contextlib.suppress(KeyError, MalformedActionError):
                reply = _fill(form, _blanks_of(action, page))
                allowed = re.fullmatch(self.grammar(page) or "(?s).*", reply)
                if allowed and _alike(self.parse(reply, page), action):
                    return reply
        return None

    def _text(self, page: pb.Observation) -> list[str]:
        text = not self.config.screenshots and actions.page_text(page, self.config.page_chars)
        return [f"Text: {text}"] if text else []

    def _beside(self, page: pb.Observation) -> Iterator[str]:
        if page.tabs and "switch_tab" in self.config.actions:
            tabs = (
                f"{number} {one_line(tab.title, _MAX_NAME)}{' (this one)' * tab.current}"
                for number, tab in enumerate(page.tabs, 1)
            )
            yield f"Tabs: {', '.join(tabs)}"
        if page.files and "upload" in self.config.actions:
            yield f"Files: {', '.join(page.files)}"

    def _asking(self, page: pb.Observation) -> Iterator[str]:
        yield "Name the element to click next."
        if first_ways := [_FORMS[name][0] for name in self._actions(page) if name != "click"]:
            yield f"Or write: {', '.join(_SHOWN.get(form, form) for form in first_ways)}"

    def _actions(self, page: pb.Observation) -> list[ActionName]:
        allowed = dict.fromkeys(self.config.actions)
        return [name for name in allowed if actions.possible_on(page, name)]

    def _forms(self, page: pb.Observation) -> list[tuple[ActionName, str]]:
        allowed = self._actions(page)
        forms = [(name, form) for name in allowed for form in _FORMS[name]]
        if "key" in allowed:
            forms += [(name, form) for name, form in _KEYBOARD_FORMS.items() if name in allowed]
        return forms

    def _offered(self, page: pb.Observation) -> list[tuple[ActionName, str]]:
        """The forms whose blanks the page can fill."""
        has_field = any(element.role in FIELDS for element in page.elements)
        return [
            (name, form)
            for name, form in self._forms(page)
            if (page.elements or "NAME" not in form) and (has_field or "FIELD" not in form)
        ]

    def _blank_patterns(self, page: pb.Observation) -> dict[str, str]:
        named = named_elements(page)
        names = [escaped(name) for name in named]
        # Without "<", free text cannot spell one of a model's added tokens.
        text = rf"[!-;=-~][ -;=-~]{{0,{self.config.text_chars - 1}}}"
        point = f"{actions.number_up_to(THOUSAND)},{actions.number_up_to(THOUSAND)}"
        place, chord = any_of([*names, point]), rf"({keys.MODIFIER}\+){{0,2}}{keys.KEY}"
        return {
            "NAME": any_of(names),
            "FIELD": any_of([escaped(name) for name in _fields(named)]),
            "X,Y": point,
            "FROM": place,
            "TO": f"({point} > ){{0,{actions.MAX_PATH_POINTS}}}{place}",
            "WAY": any_of(DIRECTIONS),
            "HELD": keys.MODIFIER,
            "NUMBER": any_of([str(number + 1) for number in range(len(page.tabs))]),
            "TEXT": text,
            "URL": text,
            "KEYS": f"{chord}( {chord}){{0,9}}",
            "FILE": any_of([escaped(name) for name in page.files]),
        }


def named_elements(page: pb.Observation) -> dict[str, pb.Element]:
    """The elements under distinct names, free of the characters that replies give a meaning."""
    named: dict[str, pb.Element] = {}
    counts: dict[str, int] = {}
    for element in page.elements:
        words = " ".join(_RESERVED.sub(" ", element.name).split())
        stem = name = words.lstrip("/ ")[:_MAX_NAME].strip() or element.role or "element"
        while name in named:
            counts[stem] = counts.get(stem, 1) + 1
            name = f"{stem} {counts[stem]}"
        named[name] = element
    return named


def with_value(name: str, element: pb.Element) -> str:
    return f"{name} ({element.value})" if element.value else name


def _fields(named: dict[str, pb.Element]) -> list[str]:
    return [name for name, element in named.items() if element.role in FIELDS]


def _fill(form: str, blanks: dict[str, str]) -> str:
    return _BLANK.sub(lambda blank: blanks[blank[0]], form)


def _action(name: ActionName, blanks: dict[str, str], page: pb.Observation) -> pb.Action:
    """Raises ValueError if a blank holds something that the page does not have."""
    action = pb.Action(kind=actions.kind_of(name), seconds=1 if name == "wait" else 0)
    for blank, written in blanks.items():
        if blank in ("NAME", "FIELD", "X,Y", "FROM"):
            place = _place(written, page)
            if isinstance(place, int):
                action.mark = place
            else:
                action.point.CopyFrom(place)
        elif blank == "TO":
            *path, end = (_place(each, page) for each in written.split(" > "))
            if len(path) > actions.MAX_PATH_POINTS or any(isinstance(each, int) for each in path):
                raise ValueError(written)
            action.path.extend(each for each in path if isinstance(each, pb.Point))
            if isinstance(end, int):
                action.to_mark = end
            else:
                action.to_point.CopyFrom(end)
        elif blank == "FILE":
            action.files.append(page.files[list(page.files).index(written)])
        elif blank in ("KEYS", "HELD"):
            action.text = keys.write_chords(keys.read_chords(written))
        else:
            action.text = written.strip()
    if name == "type" and action.text.endswith(_ENTER):
        action.text, action.press_enter = action.text.removesuffix(_ENTER), True
    return action


def _place(written: str, page: pb.Observation) -> int | pb.Point:
    """The mark of a named element, or a position."""
    if "," in written:
        x, y = map(int, written.split(","))
        if 0 <= x <= THOUSAND and 0 <= y <= THOUSAND:
            return Grid(page).point(x, y)
    elif element := named_elements(page).get(written):
        return element.mark
    raise ValueError(written)


def _by_round_point(action: pb.Action, page: pb.Observation) -> pb.Action:
    """The action with its element as the roundest position well within it. A model that clones
    the centre would spend its learning on digits that do not matter."""
    moved, grid = actions.by_points(action, page), Grid(page)
    if action.HasField("mark"):
        element = next(each for each in page.elements if each.mark == action.mark)
        middle = grid.position(moved.point)
        sizes = grid.position(pb.Point(x=element.width, y=element.height))
        point = grid.point(*map(_roundest, middle, sizes))
        if actions.element_at(page, point) == element:
            moved.point.CopyFrom(point)
    return moved


def _roundest(middle: int, size: int) -> int:
    near = (round(middle / unit) * unit for unit in (100, 50, 10, 1))
    return next(each for each in near if abs(each - middle) <= _WELL_WITHIN * size)


def _blanks_of(action: pb.Action, page: pb.Observation) -> dict[str, str]:
    """The blanks that the action can fill."""
    names = {element.mark: name for name, element in named_elements(page).items()}

    def written(point: pb.Point) -> str:
        return ",".join(map(str, Grid(page).position(point)))

    blanks = dict.fromkeys(("WAY", "URL", "KEYS", "HELD", "NUMBER"), action.text)
    blanks["TEXT"] = action.text + _ENTER * action.press_enter
    if action.HasField("mark"):
        blanks |= dict.fromkeys(("NAME", "FIELD", "FROM"), names[action.mark])
    elif action.HasField("point"):
        blanks |= dict.fromkeys(("X,Y", "FROM"), written(action.point))
    if action.WhichOneof("destination"):
        end = names[action.to_mark] if action.HasField("to_mark") else written(action.to_point)
        blanks["TO"] = " > ".join([*map(written, action.path), end])
    if len(action.files) == 1:
        blanks["FILE"] = action.files[0]
    return blanks


def _alike(parsed: pb.Action, wanted: pb.Action) -> bool:
    """Whether a form left out neither the target nor the text."""
    same_target = parsed.WhichOneof("target") == wanted.WhichOneof("target")
    return same_target and bool(parsed.text) == bool(wanted.text)
