"""The actions that a page offers, each with cues: how it relates to the instruction and to the
steps before. A cue means the same on another page, so a preference for it carries over."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from surfrl.agent.actions import by_marks
from surfrl.agent.names import FIELDS
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.episode_pb2 import EpisodeStep

Cue = tuple[object, ...]

_QUOTED = re.compile(r'"([^"]+)"|“([^”]+)”')
_PIECE = re.compile(r"(?<!\w)-?\d+|\w+")
_MAX_WORDS, _MAX_SPAN = 60, 3  # of an instruction, and of a text that is taken from it unquoted
_MAX_TYPINGS = 2000  # for one page


@dataclass(frozen=True)
class Option:
    action: pb.Action | None  # None ends the episode
    cues: tuple[Cue, ...]


def words_of(instruction: str) -> list[str]:
    words = (word.strip(""".,;:!?"“”'()""") for word in instruction.split()[:_MAX_WORDS])
    return [word for word in words if word]


def action_of(step: EpisodeStep) -> pb.Action:
    """Aimed at an element, where its point stands for one."""
    return by_marks(step.action, step.observation, ("click_at", "hover_at"))


def target_of(step: EpisodeStep) -> pb.Element | None:
    action = action_of(step)
    elements = step.observation.elements if action.HasField("mark") else ()
    return next((each for each in elements if each.mark == action.mark), None)


def _pieces(text: str) -> list[str]:
    """Words and numbers, with 06 read as 6."""
    return [piece.lstrip("0") or "0" for piece in _PIECE.findall(text)]


@dataclass(frozen=True)
class Mention:
    """How the instruction speaks of an element."""

    # quoted, named, alike (but for case), begun (its first word), or holding (a quotation)
    kind: str
    at: int = 0  # among the instruction's pieces
    after: str = ""  # the piece before
    particular: bool = True  # whether other pages of the task say something else there


class Wording:
    """An instruction, read beside the words that most instructions of its task have."""

    def __init__(self, instruction: str, usual: Collection[str] | None) -> None:
        """Without `usual`, a word is taken to vary if it is not in small letters alone."""
        self.quotations = [plain or curly for plain, curly in _QUOTED.findall(instruction)]
        self._words = words = words_of(instruction)
        if usual is None:
            usual = {*words[:1], *(word for word in words if word.isalpha() and word.islower())}
        self._varies = [word not in usual for word in words]
        placed = [(p, v) for w, v in zip(words, self._varies, strict=True) for p in _pieces(w)]
        self._pieces, self._piece_varies = [p for p, _ in placed], [v for _, v in placed]
        self._folded = [piece.casefold() for piece in self._pieces]
        # The "3" of "3rd radio", with what it counts.
        self.ordinals = re.findall(r"\b(\d+)(?:st|nd|rd|th) (\w+)", instruction)

    def mention(self, element: pb.Element) -> Mention | None:
        name = element.name.strip()
        own, quoted = _pieces(name), name in self.quotations
        tries = [
            ("named", own, self._pieces),
            ("alike", [piece.casefold() for piece in own], self._folded),
            ("begun", own[:1], self._pieces),
        ]
        for kind, wanted, pieces in tries if own else ():
            for at in range(len(pieces)):
                particular = any(self._piece_varies[at : at + len(wanted)])
                if pieces[at : at + len(wanted)] == wanted and (particular or kind != "begun"):
                    after = self._folded[at - 1] if at else ""
                    return Mention("quoted" if quoted else kind, at, after, particular or quoted)
        holds = self.quotations and all(quotation in name for quotation in self.quotations)
        return Mention("quoted" if quoted else "holding") if quoted or holds else None

    def texts(self, first_page: pb.Observation) -> dict[str, tuple[Cue, ...]]:
        """What might be typed, with where each text stands: quotations, what fields held at the
        start, and runs of the instruction's words."""
        texts: dict[str, tuple[Cue, ...]] = {}
        for number, text in enumerate(self.quotations):
            texts.setdefault(text, (("quotation",), ("quotation", number)))
        fields = [each for each in first_page.elements if each.role in FIELDS]
        for number, each in enumerate(fields, 1):
            if each.value:
                counted = [("counted value",) for n, _ in self.ordinals if n == str(number)]
                texts.setdefault(each.value, (("value",), ("value", number), *counted))
        words, varies = ["", *self._words, ""], [False, *self._varies, False]
        for length, start in itertools.product(range(1, _MAX_SPAN + 1), range(1, len(words) - 1)):
            end = start + length
            if end < len(words) and (length == 1 or varies[start]):
                whole = all(varies[start:end]) and not (varies[start - 1] or varies[end])
                kind = "varying" if whole else "partly varying" if varies[start] else "usual"
                cues = ((kind,), ("after", words[start - 1].lower()), ("before", words[end]))
                unlikely = [("unquoted",)] * bool(self.quotations)
                unlikely += [("trailing",)] * (length > 1 and not varies[end - 1])
                texts.setdefault(" ".join(words[start:end]), (*cues, *unlikely))
        return texts


class Situation:
    """A page after some steps."""

    def __init__(
        self, wording: Wording, page: pb.Observation, steps: Sequence[EpisodeStep]
    ) -> None:
        self._wording, self._page, self._steps = wording, page, steps
        targets = [target_of(step) for step in steps]
        last = targets[-1] if targets else None
        self._last = _label(last, wording.mention(last)) if last else len(steps)
        self._used = {key for step in steps if (key := _key_of_target(step))}
        self._keys = _keys(page)
        self._known = set(_keys(steps[-1].observation if steps else page).values())
        self._typed = {step.action.text for step in steps}
        self._spent = self._typed | {each.name.partition(" ")[0] for each in targets if each}
        self._mentions = {each.mark: wording.mention(each) for each in page.elements}
        unused = [each for each in page.elements if self._keys[each.mark] not in self._used]
        said = [(m.at, e.mark) for e in unused if (m := self._mentions[e.mark]) and m.particular]
        self._asked = [mark for _, mark in sorted(said)]
        self._empty = [each.mark for each in unused if each.role in FIELDS and not each.value]
        if wording.quotations and self._typed.issuperset(wording.quotations):
            self._empty = []
        self._next = {each.role: each.mark for each in reversed(unused)}

    def options(self) -> Iterator[Option]:
        """Clicking each element, typing each text into each field, and scrolling."""
        texts = self._wording.texts(self._steps[0].observation if self._steps else self._page)
        typings = (
            (element, text)
            for text in texts
            for element in self._page.elements
            if element.role in FIELDS
        )
        places: Counter[str] = Counter()
        cues: dict[int, tuple[Cue, ...]] = {}
        for element in self._page.elements:
            places[element.role] += 1
            cues[element.mark] = tuple(self._cues(element, places[element.role]))
            yield Option(
                pb.Action(kind=pb.ACTION_KIND_CLICK, mark=element.mark),
                tuple(("click", *cue) for cue in cues[element.mark]),
            )
        for element, text in itertools.islice(typings, _MAX_TYPINGS):
            field = self._keys[element.mark][1:]
            own = [*cues[element.mark], *texts[text], *((*cue, field) for cue in texts[text])]
            own += [("spent",)] * (text in self._spent)
            own += [("a button's name",)] * (("button", text, 0) in self._known)
            yield Option(
                pb.Action(kind=pb.ACTION_KIND_TYPE, mark=element.mark, text=text),
                tuple(("type", *cue) for cue in own),
            )
        stuck = bool(self._steps) and self._steps[-1].observation == self._page
        searching = places["scrollarea"] > 0 and not (self._asked or stuck)
        for way in ("down", "up"):
            yield Option(
                pb.Action(kind=pb.ACTION_KIND_SCROLL, text=way),
                (("scroll", way), ("scroll", searching), ("scroll", way, "following", self._last)),
            )

    def other(self, action: pb.Action | None) -> Option:
        """Any other action, or the end of the episode."""
        kind = ("other", action.kind, action.text) if action else ("stop",)
        waiting = bool(self._asked or self._empty)
        return Option(action, (kind[:1], (*kind, "following", self._last), (*kind, waiting)))

    def _cues(self, element: pb.Element, place: int) -> Iterator[Cue]:
        mark, role, mention = element.mark, element.role, self._mentions[element.mark]
        label = _label(element, mention)
        yield "role", role
        yield "following", self._last, label
        yield "step", len(self._steps), label
        if mention:
            yield "mentioned", mention.kind, mention.particular
            yield "mentioned after", mention.after, role
        if not (mention and mention.particular):
            yield "place", role, place
        if self._keys[mark] in self._used:
            yield ("used",)
        elif self._keys[mark] not in self._known:
            yield ("new",)
        if self._next.get(role) == mark:
            yield "next", role
        if self._asked:
            yield ("asked first",) if self._asked[0] == mark else ("passing over", bool(mention))
        if self._empty:
            yield ("empty",) if mark in self._empty else ("leaving empty", role)
        for number, thing in self._wording.ordinals:
            if number == str(place):
                yield "counted", thing.lower() in role
                yield "counted", thing, role
        if len(self._wording.quotations) == 1:
            yield "quotation says", self._wording.quotations[0], role
            yield "quotation is role", self._wording.quotations[0] in role


def _label(element: pb.Element, mention: Mention | None) -> tuple[str, str]:
    """What the element is on any page of the task: its name, unless that is the page's own."""
    return element.role, "" if mention and mention.particular else element.name


Key = tuple[str, str, int]  # an element's role and name, and how many such come before it


def _keys(page: pb.Observation) -> dict[int, Key]:
    seen: Counter[tuple[str, str]] = Counter()
    keys = {}
    for each in page.elements:
        keys[each.mark] = each.role, each.name, seen[each.role, each.name]
        seen[each.role, each.name] += 1
    return keys


def _key_of_target(step: EpisodeStep) -> Key | None:
    target = target_of(step)
    return _keys(step.observation)[target.mark] if target else None


def action_again(step: EpisodeStep, page: pb.Observation) -> pb.Action | None:
    """The step's action on another state of its page; None if the target is not there."""
    action = pb.Action()
    action.CopyFrom(step.action)
    if key := _key_of_target(step):
        marks = [mark for mark, own in _keys(page).items() if own == key]
        if not marks:
            return None
        action.mark = marks[0]
    return action
