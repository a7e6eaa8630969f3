"""Sweeps of small scripts, on either kind of sandbox."""

import contextlib
import json
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

import psutil
import pytest

from surfrl.sweeps import load_sweep, run_sweep
from tests.doubles import opensandbox_server

KINDS = ["local", "opensandbox"]
PRELUDE = """\
import json, os, subprocess, sys, time
from pathlib import Path
env = os.environ
def finish(reward, **more):
    Path("training_summary.json").write_text(json.dumps({"mean_reward": reward, **more}))
"""


@dataclass
class Lab:
    folder: Path
    kind: str
    server: opensandbox_server.Server | None
    mark: str = field(default_factory=lambda: uuid.uuid4().hex)
    """In the arguments of every trial, so that a test can find its own processes."""

    @property
    def out(self):
        return self.folder / "out"

    def write(self, script, **settings):
        (self.folder / "train.py").write_text(PRELUDE + textwrap.dedent(script))
        defaults = {"dir": str(self.out), "files": ["train.py"], "sandbox": self.kind}
        defaults |= {"command": f"python3 train.py {self.mark}", "budget": {"cpu": 4}}
        defaults |= {"limits": {"memory": "256Mi"}}
        (self.folder / "sweep.yaml").write_text(json.dumps(defaults | settings, ensure_ascii=False))
        return self.folder / "sweep.yaml"

    def run(self, script, **settings):
        return run_sweep(load_sweep(self.write(script, **settings)), quiet=True)

    @contextlib.contextmanager
    def launched(self, *overrides):
        command = [sys.executable, "-m", "surfrl.cli", "sweep", self.folder / "sweep.yaml"]
        with Popen([*command, *overrides], stdout=PIPE, stderr=STDOUT, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def files(self, trial_id):
        return self.out / "trials" / trial_id / "files"

    def log(self, trial_id):
        path = self.out / "trials" / trial_id / "log.txt"
        return path.read_text() if path.exists() else ""

    def stored(self):
        path = self.out / "results.json"
        return json.loads(path.read_text())["trials"] if path.exists() else []

    def processes(self):
        everything = psutil.process_iter(["cmdline"])
        return [each for each in everything if self.mark in (each.info["cmdline"] or ())]

    def assert_nothing_left(self):
        until(lambda: not self.processes())
        assert not (self.out / ".sandboxes").exists()
        assert not (self.server and self.server.alive)


@contextlib.contextmanager
def open_lab(kind, folder):
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.setenv("MPLCONFIGDIR", str(folder.parent / "matplotlib"))
        server = None
        if kind == "opensandbox":
            (folder / "server").mkdir()
            server = stack.enter_context(opensandbox_server.serving(folder / "server"))
            patch.setenv("OPEN_SANDBOX_DOMAIN", server.address)
            patch.setenv("OPEN_SANDBOX_API_KEY", opensandbox_server.KEY)
            patch.setattr("surfrl.sweeps.remote.POLL_SECONDS", 0.15)
        yield Lab(folder, kind, server)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return value
