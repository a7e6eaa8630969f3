"""Services as child processes, restarted when they die and ended with their parent."""

import asyncio
import contextlib
import datetime
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from surfrl.config.schema import Config
from surfrl.errors import InputError, RunError, first_cause
from surfrl.host.files import replace_file, scratch_folder
from surfrl.host.gpus import find_gpus, gpu_variables
from surfrl.host.ports import free_port
from surfrl.rpc.client import Peer
from surfrl.runs.folder import config_text

RESTARTS_LOG = "restarts.log"  # beside the services' logs, and in their form
_CRASH_LOOP = 5  # deaths of one service, without the run advancing in between
_STOP_SECONDS = 8
_POLL_SECONDS = 0.1
_DEFAULTS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",  # numpy's threads would only contend with torch's
}


@dataclass
class _Child:
    service: str
    port: int
    log: Path
    gpus: dict[str, str]  # the variables that choose them
    process: "subprocess.Popen[bytes]" = field(init=False)
    deaths: int = 0


class Supervisor:
    """`config` has the addresses of the services that it starts, and of those that were given."""

    def __init__(self, config: Config, services: Sequence[str], scratch: Path, logs: Path) -> None:
        self._children: list[_Child] = []
        addresses: dict[str, object] = {}
        gpus = find_gpus()
        for service in services:
            if not getattr(config.services, service):
                count = config.inference.replicas if service == "inference" else 1
                for index in range(count):
                    log = logs / (f"{service}-{index}.log" if count > 1 else f"{service}.log")
                    own_gpus = gpu_variables(config, service, index, gpus)
                    self._children.append(_Child(service, free_port(), log, own_gpus))
                own = tuple(_address(config, child) for child in self._children[-count:])
                addresses[service] = own if service in ("inference", "browsers") else own[0]
        self.config = config.model_copy(
            update={"services": config.services.model_copy(update=addresses)}
        )
        self._settings = scratch / "config.yaml"
        self.listing: Path | None = None  # where to keep services.json
        self.say: Callable[[str], None] = lambda _: None  # hears of each restart

    def start(self) -> None:
        self._settings.write_text(config_text(self.config), encoding="utf-8")
        for child in self._children:
            self._spawn(child)
        self._list()

    def advanced(self) -> None:
        for child in self._children:
            child.deaths = 0

    async def watch(self) -> None:
        """Restarts what dies or freezes. Raises with the cause if that does not help."""
        async with asyncio.TaskGroup() as watchers:
            for child in self._children:
                watchers.create_task(self._keep_alive(child))
                watchers.create_task(self._end_if_frozen(child))
            await asyncio.Event().wait()

    async def stop(self) -> None:
        started = [child for child in self._children if hasattr(child, "process")]
        for child in started:
            _signal(child, signal.SIGCONT)
            assert child.process.stdin
            child.process.stdin.close()
        give_up = time.monotonic() + _STOP_SECONDS
        while any(child.process.poll() is None for child in started) and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_SECONDS / 4)
        for child in started:
            _signal(child, signal.SIGKILL)
            child.process.wait()
        if self.listing:
            self.listing.unlink(missing_ok=True)

    def _spawn(self, child: _Child) -> None:
        command = [sys.executable, "-P", "-m", f"surfrl.{child.service}", "--tethered"]
        command += ["--port", str(child.port), "--config", str(self._settings)]
        child.log.parent.mkdir(exist_ok=True)
        with child.log.open("ab") as log:
            child.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=_DEFAULTS | dict(os.environ) | child.gpus,
                start_new_session=True,
            )

    async def _keep_alive(self, child: _Child) -> None:
        while True:
            while (status := child.process.poll()) is None:
                await asyncio.sleep(_POLL_SECONDS)
            _signal(child, signal.SIGKILL)  # whatever it left behind
            assert child.process.stdin
            child.process.stdin.close()
            child.deaths += 1
            if status == 2:
                raise InputError(_last_words(child.log))
            how = signal.Signals(-status).name if status < 0 else f"status {status}"
            if child.deaths >= _CRASH_LOOP:
                hint = " It may be out of memory." if status == -signal.SIGKILL else ""
                raise RunError(
                    f"The {child.service} service keeps ending, last with {how}.{hint} "
                    f"{child.log} ends: {_last_words(child.log)}"
                )
            self.say(f"The {child.service} service ended with {how}; restarting it.")
            _log_restart(child, how)
            self._spawn(child)
            self._list()

    async def _end_if_frozen(self, child: _Child) -> None:
        """Silence counts only once a process has answered: loading a model may take long."""
        limit = self.config.rpc.frozen_seconds
        peer = Peer(child.service, _address(self.config, child), self.config.rpc)
        answered, silences = None, 0
        try:
            while True:
                process, asked = child.process, time.monotonic()
                if await peer.healthy(limit / 4):
                    answered, silences = process, 0
                elif answered is child.process and (silences := silences + 1) >= 4:
                    _signal(child, signal.SIGKILL)
                await asyncio.sleep(asked + limit / 4 - time.monotonic())
        finally:
            await peer.close()

    def _list(self) -> None:
        if self.listing is None:
            return
        pids = {_address(self.config, child): child.process.pid for child in self._children}
        listing = {
            name: [
                {"address": address, "pid": pids.get(address)}
                for address in ((given,) if isinstance(given, str) else given)
            ]
            for name, given in self.config.services
            if given
        }
        replace_file(self.listing, json.dumps(listing, indent=2))


@contextlib.asynccontextmanager
async def supervised(
    config: Config,
    services: Sequence[str],
    folder: Path | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> AsyncIterator[Supervisor]:
    """Runs the services that have no address. Logs and services.json go into `folder`, if given."""
    with scratch_folder("command") as scratch:
        supervisor = Supervisor(config, services, scratch, (folder or scratch) / "logs")
        supervisor.listing = folder / "services.json" if folder else None
        supervisor.say = say
        try:
            supervisor.start()
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(supervisor.watch())
                yield supervisor
                watching.cancel()
        except BaseExceptionGroup as group:
            raise first_cause(group) from None
        finally:
            await supervisor.stop()


def _address(config: Config, child: _Child) -> str:
    return f"127.0.0.1:{child.port}" if config.rpc.everywhere else config.rpc.address(child.port)


def _signal(child: _Child, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.process.pid, number)


def _log_restart(child: _Child, how: str) -> None:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    line = {"timestamp": now, "level": "warning", "service": child.service}
    line |= {"event": "restarted", "cause": how}
    with contextlib.suppress(OSError), child.log.with_name(RESTARTS_LOG).open("a") as log:
        log.write(json.dumps(line) + "\n")


def _last_words(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 20_000))
        text = file.read().decode(errors="replace").strip()
    last = text.rpartition("\n")[2]
    with contextlib.suppress(ValueError, KeyError, TypeError):
        event = json.loads(last)
        return str(event.get("exception") or event["event"]).strip().rpartition("\n")[2]
    _, found, message = f"\n{text}".rpartition("\nerror: ")
    return message if found and "\n{" not in message else last
