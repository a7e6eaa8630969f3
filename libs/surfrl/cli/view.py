"""`surfrl view`."""

import argparse
import asyncio
import contextlib
import json
import logging
import signal
import sys
import threading
import webbrowser
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from aiohttp.http_exceptions import HttpProcessingError

from surfrl.cli.supervisor import supervised
from surfrl.config.loading import load_config
from surfrl.config.rpc import ServicesConfig
from surfrl.config.schema import Config
from surfrl.errors import NotFoundError, SurfrlError
from surfrl.rpc import security
from surfrl.runs.folder import read_summary
from surfrl.store.client import Store
from surfrl.telemetry.logs import redact
from surfrl.viewer.server import serving

_START_SECONDS = 60  # for the store's process


def run(arguments: argparse.Namespace) -> int:
    # aiohttp logs a traceback for each malformed request, quoting headers that may hold the token.
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    asyncio.run(_view(arguments))
    return 0


@contextlib.asynccontextmanager
async def viewing(folder: Path, overrides: Sequence[str] = (), port: int = 0) -> AsyncIterator[str]:
    """Serves a run until the block ends, and gives the page's address."""
    run = read_summary(folder).run
    # Where the run's services listened does not decide where the viewer does.
    here = [f"run.dir={json.dumps(str(folder), ensure_ascii=False)}", "rpc.host=127.0.0.1"]
    config = load_config(
        folder / "config.yaml", [*here, "telemetry.otlp_endpoint=null", *overrides]
    )
    named = any(each.startswith("services.checkpoints=") for each in overrides)
    screenshots = _Screenshots(config, run, named)
    async with serving(config, screenshots.get, port) as address:
        keeping = asyncio.create_task(screenshots.keep_store())
        try:
            yield address
        finally:
            keeping.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await keeping


async def _view(arguments: argparse.Namespace) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with viewing(Path(arguments.run_dir), arguments.overrides, arguments.port) as address:
        print(f"Showing {arguments.run_dir} at {address} (Ctrl-C ends it).", flush=True)
        if security.token():
            print(f"Sign in with any name, and {security.TOKEN_VARIABLE} as password.", flush=True)
        if not arguments.no_open and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        await stop.wait()


class _Screenshots:
    """Without a store, everything but the screenshots is still shown."""

    def __init__(self, config: Config, run: str, named: bool) -> None:
        self._config, self._run = _for_store(config, named), run
        self._store: Store | None = None
        self._settled = asyncio.Event()

    async def get(self, digest: str) -> bytes:
        await self._settled.wait()
        if self._store is None:
            raise NotFoundError("The run's store cannot be used.")
        return await self._store.get_blob(self._run, digest)

    async def keep_store(self) -> None:
        try:
            if self._config is None:
                raise NotFoundError(
                    "The run's store is gone. Give it as checkpoints.url=FOLDER, "
                    "or services.checkpoints=HOST:PORT."
                )
            async with supervised(self._config, ["checkpoints"]) as supervisor:
                config = supervisor.config
                self._store = Store(config.services.store_address(), config.rpc)
                self._settled.set()
                try:
                    await asyncio.Event().wait()
                finally:
                    await self._store.close()
        except SurfrlError as error:
            print(f"No screenshots can be shown. {redact(str(error))}", file=sys.stderr)
        finally:
            self._store = None
            self._settled.set()


def _for_store(config: Config, named: bool) -> Config | None:
    """Unless a service is named, the viewer starts its own: the run's may end with the run."""
    url = None if named else _place(config)
    if not (url or config.services.checkpoints):
        return None
    rpc = {"host": "127.0.0.1", "patience_seconds": _START_SECONDS if url else 1}
    address = None if url else config.services.checkpoints
    return config.model_copy(
        update={
            "rpc": config.rpc.model_copy(update=rpc),
            "checkpoints": config.checkpoints.model_copy(update={"url": url}),
            "services": ServicesConfig(checkpoints=address),
        }
    )


def _place(config: Config) -> str | None:
    folder = config.run.dir.resolve()
    url = config.checkpoints.url or str(folder / "store")
    if url.startswith("s3://"):
        return url
    places = [Path(url).expanduser()]
    if config.eval.run:  # it names its run's store by a path that may have moved
        places.append(folder.parent.parent / "store")
    return next((str(place) for place in places if place.is_dir()), None)


def _is_our_fault(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
