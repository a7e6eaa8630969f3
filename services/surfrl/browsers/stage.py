"""What a suite works with: one episode's window or warm tab, its logins and its masks."""

import base64
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from playwright.async_api import HttpCredentials, Page

from surfrl.browsers.builtin import BuiltinSession
from surfrl.browsers.masks import Masks
from surfrl.browsers.pool import Generation
from surfrl.browsers.session import Mistake, View
from surfrl.browsers.sites.instance import Instance
from surfrl.browsers.web import guard
from surfrl.browsers.web.health import Health
from surfrl.browsers.web.logins import log_in, restore, site_storage
from surfrl.browsers.web.session import WebSession
from surfrl.config.schema import Config
from surfrl.errors import SiteError, TaskError
from surfrl.host.secrets import keep_secret
from surfrl.rewards.function import Attempt, RewardFunction
from surfrl.suites.requests import task_of
from surfrl.suites.websites import SITE_PREFIX, shown_url, split_site
from surfrl.v1 import browsers_pb2 as pb

# Shorter ones would match ordinary words of a page.
_MIN_PASSWORD, _MIN_TOKEN = 6, 16


class BrowserStage:
    """`surfrl.suites.base.ServiceStage`, which describes these methods."""

    def __init__(
        self,
        request: pb.OpenLeaseRequest,
        generation: Generation,
        config: Config,
        checks: Mapping[str, RewardFunction],
    ) -> None:
        self.task, self.seed, self.config = task_of(request), request.seed, config
        self.site_url = ""
        self.site_state: Path | None = None
        self.setup: object = None
        self.masks = Masks()
        self.notices: list[str] = []  # of the suite's, for the next observation
        self.session: BuiltinSession | WebSession | None = None
        self.health: Health | None = None
        self.instance: Instance | None = None
        self.first_view: View | None = None  # where opening has already made it
        self._start, self._generation, self._checks = request.start, generation, checks
        self._has_visited = False
        self._logins: list[HttpCredentials] = []
        self._closing = contextlib.AsyncExitStack()

    @property
    def web(self) -> WebSession:
        if not isinstance(self.session, WebSession):
            raise TaskError("The suite has no page yet. Begin set_up with: await stage.open()")
        return self.session

    @property
    def page(self) -> Page:
        return self.web.window.page

    async def open(self, size: tuple[int, int] | None = None) -> Page:
        if self.session is not None:
            raise TaskError("The episode has its window already. Use stage.page.")
        self._adopt(await self._generation.web.session())
        if size:
            await self.web.window.resize(size)
        return self.page

    async def open_built_in(self) -> str:
        self.session = BuiltinSession(self._generation.builtin, self.task.website, self.seed)
        self.first_view = await self.session.start()
        return self.first_view.instruction

    async def open_private(self, site: str) -> None:
        instances = self._generation.sites[site]
        ready = await instances.take(self.config.browsers.step_seconds)
        self._closing.callback(instances.discard, ready.instance)
        self._adopt(ready.session)
        self.instance = instance = ready.instance
        self.site_url, self.site_state = instance.url, instance.state
        shown_host = shown_url(site).removeprefix("http://")
        for host in ("127.0.0.1", "localhost"):
            self.mask(f"{host}:{instance.port}", shown_host)
        self.mask(str(instance.state), "$STATE")
        await self.allow(instance.url)

    async def open_attachable(self, size: tuple[int, int], options: Mapping[str, str]) -> str:
        session, address = await self._generation.attachable(size, options)
        self._adopt(session)
        return address

    async def sign_in(self, site: str = "") -> None:
        stored = site_storage(self.config.sites[site]) if site else ""
        if stored := self._start.storage_state or stored:
            await restore(self.web.window, stored, self.instance.url if self.instance else "")

    async def log_in(self, site: str) -> None:
        await log_in(self.web, self.config.sites[site], self.site_url)

    async def allow(self, url: str) -> None:
        with _opening(url):
            address = guard.parse_url(url).geturl()
            await self.web.trust(address)
        assert self.health is not None
        self.health.own(address)
        if self._start.HasField("credentials"):
            await self._offer_credentials(guard.origin_of(address))

    async def visit(self, url: str) -> None:
        await self.allow(url)
        assert self.health is not None
        self._has_visited = True
        with _opening(url):
            try:
                async with self.web.acting() as tab:
                    await self.web.visit(tab, url)
            except Mistake:
                self.health.check()  # which may know better
                raise

    def tell(self, notice: str) -> None:
        self.notices.append(notice)

    def mask(self, text: str, shown: str) -> None:
        self.masks.add(text, shown)

    async def call_check(self, name: str, attempt: Attempt) -> float:
        return await self._checks[name](attempt)

    async def finish_opening(self) -> None:
        """What follows any suite's `set_up` on the web: further tabs, and hiding the login."""
        window = self.web.window
        window.files.update(self._start.files)
        if not self._has_visited:  # the suite made the page itself, and it has yet to settle
            async with self.web.acting():
                pass
        for url in self._start.other_sites:
            await self.allow(url)
        first = self.page
        for url in self._start.tabs:
            await window.context.new_page()
            await self.visit(self.masks.reveal(_on_site(url)))
        if self._start.tabs:
            await window.show(first)
            window.take_notices()
        self.web.limit_calls(False)
        for cookie in await window.context.cookies():
            if len(cookie["value"]) >= _MIN_TOKEN and self._is_signed_in:
                self.masks.add_secret(cookie["value"])

    def refill(self) -> None:
        """Replaces the instance that was taken. Only now, so as not to slow the first page."""
        for instances in self._generation.sites.values():
            instances.refill()

    async def close(self, broken: bool) -> None:
        async with self._closing:
            if self.session is not None:
                await self.session.close(broken)

    @property
    def _is_signed_in(self) -> bool:
        return bool(self.site_url or self._start.storage_state)

    def _adopt(self, session: WebSession) -> None:
        self.session, self.health = session, Health(session)
        session.visited = True  # so only `allow` admits a private address, and no action does
        session.limit_calls(True)

    async def _offer_credentials(self, origin: guard.Origin) -> None:
        """To this origin and its https twin only, or any server that asked would get them."""
        username, password = self._start.credentials.username, self._start.credentials.password
        keep_secret(password, "password")
        if len(password) >= _MIN_PASSWORD:
            self.masks.add_secret(password)
        header = base64.b64encode(f"{username}:{password}".encode()).decode()
        self.masks.add_secret(f"Basic {header}")
        twins = [origin._replace(scheme="https", port=443)] if origin.port == 80 else []
        for each in (origin, *twins):
            self._logins.append({"username": username, "password": password, "origin": str(each)})
        await self.web.window.context.set_http_credentials(self._logins)


def _on_site(url: str) -> str:
    """A further tab's `site://NAME/path` in the form that the episode's masks know."""
    if not url.startswith(SITE_PREFIX):
        return url
    name, path = split_site(url)
    return shown_url(name) + path


@contextlib.contextmanager
def _opening(url: str) -> Iterator[None]:
    try:
        guard.parse_url(url)
    except Mistake as mistake:
        raise TaskError(str(mistake)) from None
    try:
        yield
    except Mistake as mistake:
        raise SiteError(f"Cannot open {url[:200]}. {mistake}") from None
