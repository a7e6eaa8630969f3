"""The browsers service on built-in pages, with real Chromium."""

import asyncio
import random
import re

import pytest

from surfrl.browsers.builtin import BuiltinPages, BuiltinSession
from surfrl.browsers.chromium import Chromium
from surfrl.config.browsers import BrowsersConfig
from surfrl.errors import BusyError, InputError, RunError
from surfrl.host.chromium import find_chromium
from surfrl.suites.builtin import builtin_pages
from surfrl.v1 import browsers_pb2 as pb
from tests import browsing

COLOURS = {(255, 0, 0): "red", (0, 204, 0): "green", (0, 0, 255): "blue"}
SOME = """click-button click-tab click-dialog click-checkboxes login-user choose-list email-inbox
social-media"""


@pytest.fixture(scope="module")
def node():
    with browsing.store() as store, browsing.browsers(store, "browsers.pages=2") as running:
        yield running


def quoted(page):
    return re.findall(r'"(.*?)"', page.instruction)


def test_the_colour_pages_answer_is_in_its_pixels_alone(node):
    colours, told = set(), set()
    for seed in range(8):
        with node.open("pixels/colour", seed=seed) as page:
            picture = node.picture(page.seen)
            colour = COLOURS[picture.getpixel((80, 90))]
            page.seen.ClearField("screenshot")
            told.add((page.instruction, page.seen.SerializeToString(), page.read().text))
            assert page.click(colour).reward == 1 and not page.seen.screenshot
        with node.open("pixels/colour", seed=seed) as page:
            assert page.click("red" if colour != "red" else "blue").reward == -1
        colours.add(colour)
    assert len(colours) == 3 and len(told) == 1 and picture.size == (160, 210)


def test_span_links_tabs_and_dialogs_are_clicked_by_name(node):
    with node.open("miniwob/click-link", seed=3) as page:
        assert page.click(quoted(page)[0]).reward == 1
    with node.open("miniwob/click-tab", seed=3) as page:
        assert page.elements == [("tab", f"Tab #{number}") for number in (1, 2, 3)]
        assert page.click(re.search(r"Tab #\d", page.instruction)[0]).reward == 1
    with node.open("miniwob/click-dialog", seed=3) as page:
        assert page.elements == [("button", "Close")]
        assert page.click("Close").reward == 1


def test_episodes_of_several_steps_end_with_the_pages_reward(node):
    with node.open("miniwob/click-option", seed=3) as page:
        wanted = page.instruction.split()[1]
        assert not page.click(wanted).HasField("reward")
        assert (page.find(wanted).role, page.find(wanted).value) == ("radio", "checked")
        assert page.click("Submit").reward == 1
    with node.open("miniwob/login-user", seed=3) as page:
        for field, text in zip(("Username", "Password"), quoted(page), strict=True):
            page.act("type", field, text=text)
        assert page.click("Login").reward == 1
    with node.open("miniwob/click-collapsible", seed=3) as page:
        page.act("click", mark=1)
        assert page.click("Submit").reward == 1


def test_an_utterance_that_is_an_object_becomes_text(node):
    with node.open("miniwob/email-inbox-nl-turk", seed=1) as page:
        assert " " in page.instruction and "object" not in page.instruction


def test_marks_are_drawn_only_when_asked_for(node):
    with node.open("pixels/colour") as plain, node.open("pixels/colour", marks=True) as marked:
        assert plain.seen.screenshot != marked.seen.screenshot
        assert plain.seen.elements == marked.seen.elements


def test_capacity_is_bounded_and_a_repeated_open_takes_one_page(node):
    with node.open("pixels/colour", request_id="same") as first:
        assert node.open("pixels/colour", request_id="same").lease == first.lease
        with node.open("pixels/colour"), pytest.raises(BusyError):
            node.open("pixels/colour")
        assert node.call("GetCapacity") == pb.GetCapacityResponse(capacity=2, leased=1)


def test_bad_requests_are_refused_with_the_fix(node):
    with pytest.raises(InputError, match="Did you mean 'miniwob/click-button'"):
        node.open("miniwob/click-buton")
    with pytest.raises(InputError, match="no built-in page"):
        node.open("miniwob/../core/core")
    with pytest.raises(InputError, match="request_id"):
        node.open("pixels/colour", request_id="")
    with node.open("pixels/colour") as page:
        for kind, fields in [("answer", {}), ("unspecified", {}), ("wait", {"seconds": -1})]:
            with pytest.raises(InputError):
                page.act(kind, **fields)
        assert "only one page" in page.act("go_back").notice


@pytest.fixture
async def browser():
    chromium = await Chromium.launch(find_chromium(BrowsersConfig()))
    yield chromium.browser
    await chromium.close()


async def play(pages, task, seed, steps):
    """Every view of an episode of random actions, which the seed decides too."""
    session, dice = BuiltinSession(pages, task, seed), random.Random(seed)
    views = [await session.start()]
    while len(views) <= steps and views[-1].reward is None:
        action = pb.Action(kind=pb.ACTION_KIND_CLICK, point=pb.Point(x=80, y=120))
        if targets := views[-1].targets:
            action.mark = dice.randint(1, len(targets))
            if targets[action.mark - 1].role == "textbox":
                action.kind, action.text = pb.ACTION_KIND_TYPE, "a"
        views.append(await session.step(action))
    await session.close(broken=False)
    return views


@pytest.mark.parametrize(
    "tasks",
    [
        pytest.param([f"miniwob/{name}" for name in SOME.split()], id="some"),
        pytest.param(sorted(builtin_pages()), id="all", marks=pytest.mark.slow),
    ],
)
async def test_a_task_and_seed_give_the_same_episode_whatever_ran_before(browser, tasks):
    pages, sharing, differing = BuiltinPages(browser, remember=0), BuiltinPages(browser), []
    for task in tasks:
        fresh = await play(pages, task, 1, steps=2)
        await play(pages, task, 2, steps=3)
        await play(sharing, task, 1, steps=1)  # so that the next one there has to catch up
        if [await play(each, task, 1, steps=2) for each in (pages, sharing)] != [fresh] * 2:
            differing.append(task)
    assert differing == []
    # None of this may come from loading the page again.
    await play(pages, "miniwob/click-dialog", 1, steps=1)
    requests = []
    pages.idle[0].tab.page.on("request", lambda request: requests.append(request.url))
    await play(pages, "miniwob/click-dialog", 2, steps=1)
    assert not [url for url in requests if url.endswith(".html")]


async def test_episodes_in_the_same_state_need_one_tab_and_each_gets_its_own_reward(browser):
    pages = BuiltinPages(browser)
    group = [BuiltinSession(pages, "pixels/word", 0) for _ in range(9)]
    [first] = set(await asyncio.gather(*(each.start() for each in group)))
    assert len(browser.contexts[0].pages) == 1 and len(first.targets) == 3
    clicks = [pb.Action(kind=pb.ACTION_KIND_CLICK, mark=1 + n % 3) for n in range(9)]
    last = await asyncio.gather(*map(BuiltinSession.step, group, clicks))
    rewards = [view.reward for view in last]
    assert sorted(rewards[:3]) == [-1, -1, 1] and rewards == rewards[:3] * 3
    assert len(browser.contexts[0].pages) == 3


async def test_a_page_that_does_not_repeat_itself_fails_one_episode_and_then_shares_nothing(
    browser,
):
    pages, task = BuiltinPages(browser), "miniwob/click-button"
    [remembered] = await play(pages, task, 1, steps=0)
    await pages.idle[0].tab.call("page.eval", "core.startEpisodeReal = () => {}; 0")
    with pytest.raises(RunError, match="did not repeat itself"):
        await play(pages, task, 1, steps=1)
    assert (await play(pages, task, 1, steps=0))[0] is not remembered


async def test_the_first_click_on_a_hover_icon_hits_though_other_tabs_loaded_it_too(browser):
    pages = BuiltinPages(browser, remember=0)
    group = [BuiltinSession(pages, "miniwob/social-media", 1) for _ in range(3)]
    views = [await each.start() for each in group]
    reply = [target.name for target in views[0].targets].index("reply")
    click = pb.Action(kind=pb.ACTION_KIND_CLICK, mark=reply + 1)
    assert None not in [(await each.step(click)).reward for each in group]
