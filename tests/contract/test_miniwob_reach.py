"""MiniWoB++ tasks are solved within ten steps by replies that an agent's grammar allows."""

import asyncio
import json
import re

import pytest

from surfrl.agent.base import make_agent
from surfrl.browsers.builtin import BuiltinPages, BuiltinSession
from surfrl.browsers.chromium import Chromium
from surfrl.browsers.server import describe
from surfrl.config.agent import AgentConfig
from surfrl.config.browsers import BrowsersConfig
from surfrl.config.model import ModelConfig
from surfrl.host.chromium import find_chromium
from surfrl.v1 import browsers_pb2 as pb
from tests.miniwob_solutions import SOLUTIONS

MAX_STEPS = 10  # BrowserGym's
KINDS = {
    "dragging": "drag-box",
    "drawing": "draw-circle",
    "selecting text": "highlight-text",
    "copy and paste": "copy-paste",
    "keys": "number-checkboxes",
    "sliders": "use-slider",
    "date pickers": "choose-date",
    "hovering": "click-menu",
    "scrolling": "scroll-text-2",
}
# These pay by the distance from an exact point or angle, and a click lands on a whole pixel.
NEARLY = ("bisect-angle", "circle-center", "find-midpoint", "right-angle")
# Where the solution knows only some of a task's variants, a seed that gives one of them.
SEEDS = {"sign-agreement": 2, "click-pie-nodelay": 2}


class Player:
    """A place is an element's name, a selector, or a point."""

    def __init__(self, run, pages, mode, task):
        self._run, self._pages, self._task, self._session = run, pages, task, None
        config = AgentConfig(mode=mode, actions="all", grammar=True)
        self._agent = make_agent(config, ModelConfig())
        self.restart()

    def restart(self):
        self.close()
        self._session = BuiltinSession(
            self._pages, f"miniwob/{self._task}", SEEDS.get(self._task, 1)
        )
        view = self._run(self._session.start())
        self.instruction, self.replies = view.instruction, []
        self.quoted = re.findall(r'"(.*?)"', self.instruction)
        self._see(view)

    def close(self):
        if self._session:
            self._run(self._session.close(broken=False))

    def _see(self, view):
        self.seen, self.reward = describe(view), view.reward
        self.elements = self.seen.elements
        self.names = [element.name for element in self.elements]

    def act(self, kind, place=None, **fields):
        action = pb.Action(kind=f"ACTION_KIND_{kind.upper()}", **self._aim(place), **fields)
        assert len(self.replies) < MAX_STEPS, "; ".join(self.replies)
        self.replies.append(self._agent.write(action, self.seen))
        self._see(self._run(self._session.step(self._agent.parse(self.replies[-1], self.seen))))
        return self.reward

    def click(self, *places):
        for place in places:
            self.act("click", place)

    def type(self, place, text):
        self.act("type", place, text=text)

    def press(self, keys):
        self.act("press", text=keys)

    def drag(self, start, *places):
        ((key, end),) = self._aim(places[-1]).items()
        path = [pb.Point(x=x, y=y) for x, y in places[:-1]]
        return self.act("drag", start, path=path, **{f"to_{key}": end})

    def reveal(self, selector):
        while (found := self._locate(selector)).scroll:
            pane = (found.scroll_at.x, found.scroll_at.y) if found.HasField("scroll_at") else None
            self.act("scroll", pane, text=found.scroll)
        assert found.HasField("point"), (selector, self.names, self.replies)
        return found.point

    def _aim(self, place):
        if place is None:
            return {}
        if isinstance(place, tuple):
            return {"point": pb.Point(x=round(place[0]), y=round(place[1]))}
        if place in self.names:
            return {"mark": self.names.index(place) + 1}
        return {"point": self.reveal(place)}

    def _locate(self, selector):
        locator = pb.Locator(selectors=[pb.SelectorChain(parts=[selector])])
        return self._run(self._session.locate(locator))

    def count(self, selector):
        return self._locate(selector).count

    def said(self, pattern):
        return re.findall(pattern, self.instruction)[0]

    def js(self, source):
        return self._run(self._run(self._session.tab()).call("page.eval", source))

    def text(self, selector):
        return self.js(f"document.querySelector({json.dumps(selector)}).textContent")

    def _boxes(self, selector):
        every = f"[...document.querySelectorAll({json.dumps(selector)})]"
        sides = "({ left, top, right, bottom }) => [left, top, right, bottom]"
        return self.js(f"{every}.map((each) => each.getBoundingClientRect()).map({sides})")

    def box(self, selector):
        return self._boxes(selector)[0]

    def centres(self, selector):
        boxes = self._boxes(selector)
        return [((left + right) / 2, (top + bottom) / 2) for left, top, right, bottom in boxes]


@pytest.fixture(scope="module")
def solve():
    loop = asyncio.new_event_loop()
    run = loop.run_until_complete
    chromium = run(Chromium.launch(find_chromium(BrowsersConfig())))
    pages = BuiltinPages(chromium.browser)

    def solved(task, mode):
        player = Player(run, pages, mode, task)
        SOLUTIONS[task](player)
        player.close()
        return player

    yield solved
    run(chromium.close())
    loop.close()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        pytest.param(kind, mode, marks=() if row % 3 == column else pytest.mark.slow)
        for row, kind in enumerate(KINDS)
        for column, mode in enumerate(["marks", "coordinates", "names"])
    ],
)
def test_each_kind_of_interaction_solves_a_task_in_each_mode(solve, kind, mode):
    player = solve(KINDS[kind], mode)
    assert player.reward == 1, (player.instruction, player.replies)


@pytest.mark.slow
@pytest.mark.parametrize("task", sorted(SOLUTIONS))
def test_each_of_browsergyms_tasks_is_within_reach(solve, task):
    assert len(SOLUTIONS) == 125
    player = solve(task, "names")
    assert (player.reward or 0) >= (0.9 if task in NEARLY else 1), (
        player.reward,
        player.instruction,
        player.replies,
    )
