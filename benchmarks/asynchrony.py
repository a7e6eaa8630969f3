"""Simulated: the asynchronous loop against lock-step batches, its own synchronous mode, and its
slowest stage alone. The coordinator's loop and journal are real; the rest is virtual delays.

The medians are of a real page (3 s to open, 1.5 s to act), an 8B model (2 s a reply), a hosted
judge (8 s) and 16 training GPUs (about 20 s for 128 episodes). Episodes end with a chance of 10% at
each step, or after 30. Every group teaches, so that all ways train on all of their episodes.
"""

import asyncio
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import structlog

from tests.doubles.simulated import Cluster, Delays, in_virtual_time, train

SETTINGS = {"mild": Delays(spread=0.5), "harsh": Delays(spread=1.0, stalls=0.01)}
PAGES = BATCH = 128
STEPS, WARM_UP, SEEDS, LIMIT = 24, 4, 3, 30


async def ours(cluster, staleness):
    """Episodes trained per second, without the first and last steps, where the pipeline is idle."""
    times, clock = {}, asyncio.get_running_loop().time
    with tempfile.TemporaryDirectory() as folder:
        lines = await train(
            cluster,
            Path(folder),
            f"run.steps={STEPS + 2 * WARM_UP}",
            f"rollout={{group_size: 8, groups_per_step: {BATCH // 8}, max_staleness: {staleness}}}",
            on_step=lambda step: times.setdefault(step, clock()),
        )
    first, last = lines[WARM_UP - 1], lines[-WARM_UP - 1]
    return (last["episodes"] - first["episodes"]) / (times[last["step"]] - times[first["step"]])


async def lock_step(cluster):
    """Every episode of a batch takes each action together; then all are judged; then one update."""
    delays = cluster.delays

    async def together(count, *delay):
        await asyncio.gather(*(cluster.wait(*delay) for _ in range(count)))

    for _ in range(STEPS):
        await together(alive := BATCH, delays.reset, delays.stalls)
        for _ in range(LIMIT):
            await together(alive, delays.generate)
            await together(alive, delays.act, delays.stalls)
            alive = sum(cluster.rng.random() >= delays.ending for _ in range(alive))
        await together(BATCH, delays.judge)
        await asyncio.sleep(delays.train * BATCH + delays.load)
    return STEPS * BATCH / asyncio.get_running_loop().time()


async def slowest_stage(cluster):
    """The pages running episodes back to back with nothing to wait for, or the learner alone."""
    delays, clock = cluster.delays, asyncio.get_running_loop().time
    for _ in range(episodes := STEPS * BATCH):
        await cluster.wait(delays.reset, delays.stalls)
        for _ in range(LIMIT):
            await cluster.wait(delays.generate)
            await cluster.wait(delays.act, delays.stalls)
            if cluster.rng.random() < delays.ending:
                break
    return min(PAGES * episodes / clock(), 1 / delays.train)


def main():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    for name, delays in SETTINGS.items():
        clusters = [Cluster(delays, PAGES, seed=seed) for seed in range(SEEDS)]

        def rates(way, *arguments, clusters=clusters):
            return [in_virtual_time(way(replace(c, trained={}), *arguments)) for c in clusters]

        others = {
            "lock-step": rates(lock_step),
            "max_staleness=0": rates(ours, 0),
            "slowest stage": rates(slowest_stage),
        }
        for staleness in (2, 4):
            own = rates(ours, staleness)
            print(f"{name}, max_staleness={staleness}: {statistics.median(own):.2f} episodes/s")
            for other, theirs in others.items():
                ratios = sorted(a / b for a, b in zip(own, theirs, strict=True))
                print(f"  against {other}: {ratios[1]:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
