"""Leases: who holds which page, until when, and the deadline on everything done to it."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import structlog

from surfrl.browsers.pool import Generation, Pool
from surfrl.browsers.session import Mistake, Session
from surfrl.config.browsers import BrowsersConfig
from surfrl.errors import BusyError, InputError, NotFoundError, RunError

log = structlog.get_logger()

_SWEEP_SECONDS = 5


@dataclass
class Lease:
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    run: str = ""
    marks: bool = False
    lifetime: float | None = None  # seconds in all; without one, it expires when left idle
    expires: float = float("inf")
    generation: Generation | None = None
    session: Session | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def expired(self) -> bool:
        return self.expires < time.monotonic() and not self.lock.locked()


class Leases:
    def __init__(self, pool: Pool, config: BrowsersConfig) -> None:
        self._pool, self._config = pool, config
        self.held: dict[str, Lease] = {}
        self._releasing: set[asyncio.Task[None]] = set()

    async def open(self, lease: Lease, builtin: str | None) -> None:
        """Gives the lease a session: for a built-in page, or else a blank one for the web."""
        if len(self.held) >= self._config.pages:
            raise BusyError(f"All {self._config.pages} pages are leased (browsers.pages).")
        self.held[lease.id] = lease
        try:
            generation = lease.generation = await self._pool.current()
            generation.users += 1
            async with self._deadline(lease):
                lease.session = await (
                    generation.builtin.session(builtin) if builtin else generation.web.session()
                )
        except BaseException:
            self.end(lease, broken=True)
            raise
        lease.expires = time.monotonic() + (lease.lifetime or self._config.lease_seconds)

    def find(self, lease_id: str) -> Lease:
        lease = self.held.get(lease_id)
        if lease is None or lease.expired:
            raise NotFoundError("The lease has ended or expired.")
        return lease

    @contextlib.asynccontextmanager
    async def using(self, lease: Lease) -> AsyncIterator[Session]:
        """The lease's session, for one caller at a time and within the step's deadline."""
        async with lease.lock:
            if lease.id not in self.held or lease.session is None:
                raise NotFoundError("The lease has ended or expired.")
            try:
                async with self._deadline(lease):
                    yield lease.session
            finally:
                if lease.lifetime is None:
                    lease.expires = time.monotonic() + self._config.lease_seconds

    @contextlib.asynccontextmanager
    async def _deadline(self, lease: Lease) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._config.step_seconds):
                yield
        except (InputError, Mistake):
            raise
        except Exception as error:  # Playwright raises a bare Exception when its driver dies
            self.end(lease, broken=True)
            if isinstance(error, RunError):
                raise
            if isinstance(error, TimeoutError):
                seconds = self._config.step_seconds
                raise RunError(
                    f"The page did not answer within {seconds:g} s (browsers.step_seconds)."
                ) from None
            cause = str(error).partition("\n")[0][:300]
            raise RunError(f"The page was lost: {cause}") from error

    async def close(self, lease_id: str) -> None:
        """Ends the lease once the call that is using it, if any, has returned."""
        if lease := self.held.get(lease_id):
            async with lease.lock:
                self.end(lease)

    def end(self, lease: Lease, broken: bool = False) -> None:
        """Frees the lease's place at once. Its page closes in the background."""
        if self.held.pop(lease.id, None) and lease.generation:
            task = asyncio.create_task(self._pool.release(lease.generation, lease.session, broken))
            self._releasing.add(task)
            task.add_done_callback(self._releasing.discard)

    async def sweep(self) -> None:
        """Expires leases and recycles Chromium, for ever."""
        while True:
            await asyncio.sleep(min(_SWEEP_SECONDS, self._config.lease_seconds))
            for lease in list(self.held.values()):
                if lease.expired:
                    log.info("lease expired", lease=lease.id)
                    self.end(lease)
            await self._pool.recycle()


@contextlib.asynccontextmanager
async def leasing(config: BrowsersConfig) -> AsyncIterator[Leases]:
    """Runs Chromium until the block ends."""
    pool = Pool(config)
    leases = Leases(pool, config)
    sweeper = asyncio.create_task(leases.sweep())
    try:
        await pool.current()
        yield leases
    finally:
        sweeper.cancel()
        await pool.close()
