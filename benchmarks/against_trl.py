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
from pathlib import Path

import torch

from benchmarks.pages import Pages
from surfrl.cli.export import fetch_version
from surfrl.config.loading import load_config
from surfrl.coordinator.seeds import held_out_page
from surfrl.inference.engine import Sampling
from surfrl.runs.folder import config_text, read_summary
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
        same_torch = [
            python,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            f"torch=={torch.__version__}",
        ]
        subprocess.run(same_torch)
        uv = Path(sys.executable).with_name("uv")
        subprocess.run(
            [uv, "pip", "install", "--python", python, TRL, "-e", ".[learner]"], check=True
        )
    return python


def train_ours(folder, settings):
    """The seconds at the end of each step."""
    command = [sys.executable, "-m", "surfrl.cli", "train", "miniwob", f"run.dir={folder}"]
    subprocess.run([*command, *settings], check=True, stdout=subprocess.DEVNULL)
    events = [json.loads(e) for e in (folder / "logs/coordinator.log").read_text().splitlines()]
    [start] = [event["wall_seconds"] for event in events if event["event"] == "training begins"]
    return [0, *(line["wall_seconds"] - start for line in runs.metrics(folder))]


def train_peer(folder, settings, micro_batch):
    folder.mkdir()
    path = folder / "config.yaml"
    path.write_text(config_text(load_config("miniwob", [*settings, f"run.dir={folder}"])))
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    command = [peer_python(), "-m", "benchmarks.trl_peer", path, str(micro_batch)]
    subprocess.run(command, check=True, stdout=sys.stderr, env=environment)
    return json.loads((folder / "seconds.json").read_text())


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


async def time_to(target, evaluator, seconds, adapter_of, every):
    """When the held-out success first reaches the target, between two evaluated steps."""
    before = (0, evaluator.untrained)
    for step in range(every, len(seconds), every):
        rate = await evaluator.success(await adapter_of(step))
        print(f"  step {step}, {seconds[step]:.0f} s: {rate:.1%}", flush=True)
        if rate >= target:
            return before[0] + (seconds[step] - before[0]) * (target - before[1]) / (
                rate - before[1]
            )
        before = seconds[step], rate
    return float("inf")


async def compare(arguments, root, shared):
    config = load_config("miniwob", [*SETTINGS, *shared, f"inference.threads={os.cpu_count()}"])
    if arguments.target:
        evaluator = await Evaluator().start(config)
        evaluator.untrained = await evaluator.success(None)
        print(f"untrained: {evaluator.untrained:.1%}")
        assert evaluator.untrained < arguments.target, "the target is no higher than the start"
    paces, times = [], {"surfrl": [], "TRL": []}
    for seed in range(arguments.seeds):
        settings = [*SETTINGS, f"run.seed={seed}", f"run.steps={arguments.steps}"]
        own, peer = root / f"surfrl-{seed}", root / f"trl-{seed}"
        seconds = {
            "TRL": train_peer(peer, settings + shared, arguments.micro_batch),
            "surfrl": train_ours(own, settings),
        }
        rates = {name: 32 * arguments.steps / each[-1] for name, each in seconds.items()}
        paces.append(rates["surfrl"] / rates["TRL"])
        print(f"seed {seed}: " + ", ".join(f"{n} {r:.2f} episodes/s" for n, r in rates.items()))

        async def own_adapter(step, own=own):
            stored = load_config("miniwob", [f"run.dir={own}"])
            await fetch_version(stored, read_summary(own).run, step, own / str(step))
            return own / str(step)

        async def peer_adapter(step, peer=peer):
            return peer / str(step)

        for name, adapter in (("surfrl", own_adapter), ("TRL", peer_adapter))[
            : 2 * bool(arguments.target)
        ]:
            print(f" {name}")
            times[name].append(
                await time_to(arguments.target, evaluator, seconds[name], adapter, arguments.every)
            )
    print(f"pace: {statistics.median(paces):.2f}x ({min(paces):.2f} to {max(paces):.2f})")
    if arguments.target:
        print({name: [round(each, 1) for each in values] for name, values in times.items()})
        ratio = statistics.median(times["TRL"]) / statistics.median(times["surfrl"])
        print(f"time to {arguments.target:.0%}: {ratio:.2f}x sooner (inf: not reached)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--every", type=int, default=3, help="steps between evaluations")
    parser.add_argument("--micro-batch", type=int, default=8, help="episodes in a pass of TRL")
    parser.add_argument("--target", type=float, default=0.8, help="0 measures only the pace")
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
