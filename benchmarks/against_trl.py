"""surfrl against TRL's GRPOTrainer, one after the other on the same cores.

Both train the demo's model on two one-step MiniWoB++ tasks, with 4 groups of 8 episodes in every
step, whether or not their rewards differ. The clocks run from the first episode to each step's end.
One evaluator then scores both sides' adapters on the same held-out pages.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.pages import Pages
from surfrl.config.loading import load_config
from surfrl.coordinator.rollout.seeds import held_out_page
from surfrl.inference.engines.base import Sampling
from surfrl.launcher.export import fetch_version
from surfrl.runs.folder import config_text, read_config, read_summary
from tests import runs
from tests.learning import start_engine
from tests.processes import service

TRL = "trl==1.20.0"
ENVIRONMENT = Path(".envs/trl")
SETTINGS = [
    "tasks={train: [miniwob/click-button, miniwob/click-link], max_steps: 1}",
    *("rollout.oversampling=1", "eval.episodes=0", "checkpoints.keep_every=1"),
]
HELD_OUT, DRAWS = 60, 8  # pages, and replies on each


def peer_python():
    python = ENVIRONMENT / "bin/python"
    if not (ENVIRONMENT / "bin/trl").exists():
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        uv, same_torch = Path(sys.executable).with_name("uv"), f"torch=={version('torch')}"
        install = [uv, "pip", "install", "--python", python, TRL, same_torch, "-e", ".[learner]"]
        subprocess.run(install, check=True)
    return python


@dataclass
class Step:
    seconds: float  # since the first episode
    teaching: int  # its groups whose rewards differ
    adapter: Path


async def train_ours(folder, settings):
    command = [sys.executable, "-m", "surfrl.cli", "train", "miniwob", f"run.dir={folder}"]
    subprocess.run([*command, *settings], check=True, stdout=subprocess.DEVNULL)
    events = [json.loads(e) for e in (folder / "logs/coordinator.log").read_text().splitlines()]
    [start] = [event["wall_seconds"] for event in events if event["event"] == "training begins"]
    for line in runs.metrics(folder):
        adapter = folder / str(line["step"])
        await fetch_version(read_config(folder), read_summary(folder).run, line["step"], adapter)
        teaching = round(line["groups"] * (1 - line["groups_dropped_share"]))
        yield Step(line["wall_seconds"] - start, teaching, adapter)


async def train_peer(folder, settings, micro_batch):
    """After each step the peer waits, off the clock, until the next one is asked for."""
    folder.mkdir()
    path, config = folder / "config.yaml", load_config("miniwob", [*settings, f"run.dir={folder}"])
    path.write_text(config_text(config))
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    command = [peer_python(), "-m", "benchmarks.trl_peer", path, str(micro_batch)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=environment, **pipes) as peer:
        try:
            for step in range(1, config.run.steps + 1):
                seconds, teaching = json.loads(peer.stdout.readline())
                yield Step(seconds, teaching, folder / str(step))
                peer.stdin.write("\n")
        finally:
            peer.kill()


class Evaluator:
    async def start(self, config):
        self._pages, self._engine = Pages(config), await start_engine(config)
        tasks, self._rewards = config.tasks.train, {}
        pages = [(t, held_out_page(1, t, n)) for t in tasks for n in range(HELD_OUT // len(tasks))]
        self._seen = {page: await self._pages.look(*page) for page in pages}
        return self

    async def success(self, adapter):
        await self._engine.load(adapter)
        return statistics.mean(await asyncio.gather(*map(self._page, self._seen)))

    async def _page(self, page):
        (messages, grammar, png), processor = self._seen[page], self._engine.policy.processor
        digest = messages[0].parts[0].image
        prompt = processor.prompt(messages, {digest: processor.picture(digest, png)})
        draws = (Sampling(1, 32, grammar, page[1] * DRAWS + n) for n in range(DRAWS))
        made = await asyncio.gather(*(self._engine.generate(prompt, each) for each in draws))
        replies = [processor.text(each.ids) for each in made]
        for reply in replies:
            if (page, reply) not in self._rewards:
                self._rewards[page, reply] = await self._pages.reward(*page, reply)
        return statistics.mean(self._rewards[page, reply] for reply in replies)


async def follow(training, evaluator, arguments):
    """The steps up to the target, and when it was reached, between two evaluated steps."""
    steps, then, low = [], 0, evaluator and evaluator.untrained
    async with contextlib.aclosing(training):
        async for step in training:
            steps.append(step)
            if not evaluator or len(steps) % arguments.every:
                continue
            rate = await evaluator.success(step.adapter)
            print(f"  step {len(steps)}, {step.seconds:.0f} s: {rate:.1%}", flush=True)
            if rate >= arguments.target:
                return steps, then + (step.seconds - then) * (arguments.target - low) / (rate - low)
            then, low = step.seconds, rate
    return steps, float("inf")


async def compare(arguments, root, shared):
    both = [*SETTINGS, *arguments.settings]
    config = load_config("miniwob", [*both, *shared, f"inference.threads={os.cpu_count()}"])
    evaluator, paces, times = None, [], {"surfrl": [], "TRL": []}
    if arguments.target:
        evaluator = await Evaluator().start(config)
        evaluator.untrained = await evaluator.success(None)
        print(f"untrained: {evaluator.untrained:.1%}")
        assert evaluator.untrained < arguments.target, "the target is no higher than the start"
    for seed in range(arguments.seeds):
        settings, steps = [*both, f"run.seed={seed}", f"run.steps={arguments.steps}"], {}
        for name, training in (
            ("surfrl", train_ours(root / f"surfrl-{seed}", settings)),
            ("TRL", train_peer(root / f"trl-{seed}", settings + shared, arguments.micro_batch)),
        ):
            print(f"seed {seed}, {name}", flush=True)
            steps[name], reached = await follow(training, evaluator, arguments)
            times[name].append(reached)
        count = min(map(len, steps.values()))  # the pace is over the steps that both took
        for name, each in steps.items():
            teaching = sum(step.teaching for step in each[:count])
            print(
                f"  {name}: {32 * count / each[count - 1].seconds:.2f} episodes/s; "
                f"rewards differ in {teaching} of {4 * count} groups"
            )
        paces.append(steps["TRL"][count - 1].seconds / steps["surfrl"][count - 1].seconds)
    print(f"pace: {statistics.median(paces):.2f}x ({min(paces):.2f} to {max(paces):.2f})")
    if evaluator:
        print({name: [round(each, 1) for each in values] for name, values in times.items()})
        ratio = statistics.median(times["TRL"]) / statistics.median(times["surfrl"])
        print(f"time to {arguments.target:.0%}: {ratio:.2f}x sooner (inf: not reached)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--every", type=int, default=2, help="steps between evaluations")
    parser.add_argument("--micro-batch", type=int, default=8, help="episodes in a pass of TRL")
    parser.add_argument("--target", type=float, default=0.8, help="0 measures only the pace")
    parser.add_argument("settings", nargs="*", help="for both sides, such as model.dtype=float32")
    with contextlib.ExitStack() as stack:
        arguments, root = (
            parser.parse_args(),
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
        )
        store = stack.enter_context(service("checkpoints", f"checkpoints.url={root}/store"))
        shared = [f"services.checkpoints={store.address}"]
        shared += [f"services.browsers={stack.enter_context(service('browsers', *shared)).address}"]
        asyncio.run(compare(arguments, root, shared))


if __name__ == "__main__":
    main()
