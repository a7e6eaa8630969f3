"""Built-in pages: MiniWoB++ and our own, on warm tabs that are reset without a reload.

The task, the seed and the actions decide such a page. So episodes that are in the same state, as
those of a group often are, share one view of it, and an episode takes a tab only to go further.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import cachetools
from playwright.async_api import Browser, BrowserContext, Page, Request, Route
from playwright.async_api import Error as PlaywrightError

from surfrl.browsers.page import actions, frames, mouse
from surfrl.browsers.page.tab import Desk, Tab, script
from surfrl.browsers.session import Mistake, View
from surfrl.errors import RunError
from surfrl.suites.builtin import page_folders
from surfrl.v1 import browsers_pb2 as pb

SIZE = (160, 210)
_ORIGIN = "http://pages.invalid"  # answered from disk; no request leaves Chromium
_HOST_FOLDER = Path(__file__).parent / "pages"
_MAX_WAIT_SECONDS = 60
_REMEMBERED_VIEWS = 256

_State = tuple[str, int, tuple[bytes, ...]]  # the task, the seed and the actions


async def _serve(route: Route) -> None:
    url = route.request.url
    name = unquote(urlsplit(url).path).lstrip("/")
    inside = url.startswith(f"{_ORIGIN}/") and ".." not in name
    files = [folder / name for folder in (_HOST_FOLDER, *page_folders())] if inside else []
    path = next((file for file in files if file.is_file()), None)
    with contextlib.suppress(PlaywrightError):
        # Some pages are UTF-8 without saying so.
        kind = "text/html; charset=utf-8" if name.endswith(".html") else None
        await (route.fulfill(path=path, content_type=kind) if path else route.abort())


class _Host:
    """A tab with pages/host.html, and the requests that it is waiting for."""

    def __init__(self, tab: Tab) -> None:
        self.tab = tab
        self.tasks: set[str] = set()
        self.loading: set[Request] = set()
        self.loaded = asyncio.Event()
        self.loaded.set()
        self.disturbed = False  # something began to load since this was last cleared
        self.crashed = False
        tab.page.on("request", self._begin)
        tab.page.on("requestfinished", self._end)
        tab.page.on("requestfailed", self._end)
        tab.page.on("crash", self._crash)

    async def screenshot(self) -> bytes:
        """Empty if an image began to load meanwhile, as that changes pixels and layout."""
        png = b"" if self.disturbed else await self.tab.screenshot()
        return b"" if self.disturbed else png

    def _begin(self, request: Request) -> None:
        self.loading.add(request)
        self.loaded.clear()
        self.disturbed = True

    def _end(self, request: Request) -> None:
        self.loading.discard(request)
        if not self.loading:
            self.loaded.set()

    def _crash(self, _: Page) -> None:
        self.crashed = True
        self._closing = asyncio.create_task(self.tab.page.close())  # fails the calls that wait


class BuiltinPages:
    """The warm tabs of one Chromium, and the views that they gave last."""

    def __init__(self, browser: Browser, remember: int = _REMEMBERED_VIEWS) -> None:
        self._browser = browser
        self._context: BrowserContext | None = None
        self._creating = asyncio.Lock()
        self.idle: list[_Host] = []
        self.unsteady: set[str] = set()  # tasks that did not repeat themselves, and share nothing
        self._views = cachetools.LRUCache[_State, View](remember)
        self._playing: dict[_State, asyncio.Event] = {}

    async def view(self, state: _State, play: Callable[[], Awaitable[View]]) -> View:
        if state[0] in self.unsteady or not self._views.maxsize:
            return await play()
        while other := self._playing.get(state):
            await other.wait()
        if state not in self._views:
            self._playing[state] = asyncio.Event()
            try:
                self._views[state] = await play()
            finally:
                self._playing.pop(state).set()
        return self._views[state]

    async def take(self, website: str) -> _Host:
        # One at a time: an episode that ends meanwhile frees a tab, which saves making one.
        async with self._creating:
            self.idle = [host for host in self.idle if not host.crashed]
            if not self.idle:
                return await self._create()
            host = max(reversed(self.idle), key=lambda host: website in host.tasks)
            self.idle.remove(host)
            return host

    async def _create(self) -> _Host:
        if self._context is None:
            context = await self._browser.new_context(
                viewport={"width": SIZE[0], "height": SIZE[1]}, locale="en-US", timezone_id="UTC"
            )
            context.set_default_timeout(0)
            await context.add_init_script(script("clock"))
            await context.route("**/*", _serve)
            self._context = context
        page = await self._context.new_page()
        await page.goto(f"{_ORIGIN}/host.html")
        return _Host(await Tab.attach(page, SIZE))


class BuiltinSession:
    def __init__(self, pages: BuiltinPages, website: str, seed: int) -> None:
        self._pages, self._website, self._seed = pages, website, seed
        self._actions: list[pb.Action] = []
        self._shown: list[View] = []
        self._host: _Host | None = None
        self._played = 0  # the views that its own tab has been through

    async def start(self) -> View:
        return await self._show()

    async def step(self, action: pb.Action) -> View:
        if self._shown[-1].reward is not None:
            return self._shown[-1]
        self._actions.append(action)
        return await self._show()

    async def tab(self) -> Tab:
        """In the state that was shown last."""
        return (await self._catch_up()).tab

    async def read(self, selectors: list[str]) -> pb.ReadPageResponse:
        return await (await self.tab()).read(self._website, selectors)

    async def locate(self, locator: pb.Locator) -> pb.Located:
        return await frames.locate(await self.tab(), locator)

    async def close(self, broken: bool) -> None:
        if self._host and broken:
            await self._host.tab.page.close()
        elif self._host:
            self._pages.idle.append(self._host)

    async def _show(self) -> View:
        async def play() -> View:
            return await self._advance(await self._catch_up(), None)

        actions = tuple(action.SerializeToString() for action in self._actions)
        self._shown.append(await self._pages.view((self._website, self._seed, actions), play))
        return self._shown[-1]

    async def _catch_up(self) -> _Host:
        host = self._host = self._host or await self._pages.take(self._website)
        for shown in self._shown[self._played :]:
            if await self._advance(host, shown) != shown:
                self._pages.unsteady.add(self._website)
                raise RunError("The page did not repeat itself for the same seed and actions.")
        return host

    async def _advance(self, host: _Host, shown: View | None) -> View:
        """Takes the tab one view further. What was `shown` there saves a screenshot."""
        seen, notice = await (self._act(host.tab) if self._played else self._reset(host))
        instruction = str(seen.get("instruction", ""))
        while True:
            (targets, text), png = frames.take_in(host.tab, seen), b""
            if seen["reward"] is not None:
                break
            if png := shown.png if shown and shown.targets == targets else await host.screenshot():
                break
            await host.loaded.wait()
            host.disturbed = False
            seen = await host.tab.call("look", 0)
        self._played += 1
        title, reward = seen["title"], seen["reward"]
        return View(self._website, title, SIZE, png, targets, notice, reward, instruction, text)

    async def _reset(self, host: _Host) -> tuple[Any, str]:
        host.tasks.add(self._website)
        if host.tab.pointer is not None:
            await mouse.move(host.tab, (-1, -1))
        host.tab.pointer, host.tab.desk = None, Desk()
        return await host.tab.call("start", self._website, str(self._seed)), ""

    async def _act(self, tab: Tab) -> tuple[Any, str]:
        action, before = self._actions[self._played - 1], self._shown[self._played - 1]
        notice, milliseconds = "", []
        try:
            if action.kind in actions.OF_THE_WINDOW:
                raise Mistake("This task has only one page.")
            if action.kind == pb.ACTION_KIND_WAIT:
                milliseconds = [1000 * min(action.seconds, _MAX_WAIT_SECONDS)]
            else:
                await actions.perform(tab, action, before.targets, still=True)
        except Mistake as mistake:
            notice = str(mistake)
        return await tab.call("look", *milliseconds), notice
