"""The learner's and the engine's FLOPs on `miniwob-all`, as shares of this CPU's matrix peak.

Both get the successes of a short exploration. Counted are the products of the language model and
of the vision tower, once for each token and screenshot; the adapters' own are not.
"""

import argparse
import asyncio
import functools
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter

import torch

from surfrl.agent.base import make_agent
from surfrl.config.loading import load_config
from surfrl.coordinator.batches import cloned_examples
from surfrl.coordinator.collecting.warm_start import in_own_words
from surfrl.inference.engines.base import Sampling
from surfrl.learner.batches import make_item
from surfrl.learner.updates import Minibatch, Updater
from surfrl.models.cpu.kernels import instructions, load_kernels
from surfrl.models.cpu.products import Linear
from surfrl.runs.datasets import dataset_path, read_successes
from surfrl.store.wire import reuse_buffers
from tests.learning import Student, start_engine

RECIPE = "miniwob-all"
ONEDNN = torch.ops.mkldnn._linear_pointwise


def matrix_peak(dtype):
    """The fastest of many large products, in FLOPs a second: by torch as it is, by oneDNN on
    weights that are laid out for it, and by our own kernel."""
    rates, kernels = [], load_kernels(dtype, instructions(dtype))
    for size, _ in itertools.product((768, 1024, 2048), range(10)):
        left, layer = torch.randn(size, size).to(dtype), torch.nn.Linear(size, size, False)
        right = layer.to(dtype).requires_grad_(False).weight
        laid_out = torch.ops.mkldnn._reorder_linear_weight(right, size)
        products = [
            functools.partial(torch.matmul, left, right),
            functools.partial(ONEDNN, left, laid_out, None, "none", [], ""),
            *([functools.partial(Linear(kernels, layer).forward, left)] if kernels else []),
        ]
        for product in products:
            start = time.perf_counter()
            product()
            rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)


def episodes_of(folder, config, processor):
    """Each episode's examples, and all their screenshots."""
    agent, episodes, pictures = make_agent(config.agent, config.model), [], {}
    for lesson in read_successes(dataset_path(folder)):
        pictures |= {name: processor.picture(name, data) for name, data in lesson.images.items()}
        episode = in_own_words(lesson, agent, Counter())
        episodes.append(list(cloned_examples(episode, agent, 1, 0)))
    random.Random(0).shuffle(episodes)
    return episodes, pictures


def tower_flops(student, episodes, pictures):
    parts = (part for each in episodes for turn in each[-1].prompt for part in turn.parts)
    shown = [pictures[name] for name in {part.image for part in parts if part.HasField("image")}]
    tower = student.processor.config.vision_config
    layer = tower.hidden_size * (4 * tower.hidden_size + 2 * tower.intermediate_size)
    patches = sum(each.width * each.height for each in shown) // tower.patch_size**2
    return 2 * patches * layer * tower.num_hidden_layers


def learner_rates(config, student, batches, pictures):
    forward = student.forward
    updater = Updater(config, forward, student.updater._ranks, len(batches))
    for step, batch in enumerate(batches, 1):
        forward.flops, start = 0.0, time.perf_counter()
        forward.policy.forget_images()
        items = [make_item(each, student.processor, pictures) for own in batch for each in own]
        updater.step(step, [Minibatch(items, sum(len(item.logprobs) for item in items))])
        seconds = time.perf_counter() - start
        yield (forward.flops + tower_flops(student, batch, pictures)) / seconds


async def engine_rates(config, student, batches, pictures):
    """A batch's episodes run at once. Each reply is as long as the one that it stands in for."""
    engine, processor, rates = await start_engine(config), student.processor, []

    async def play(episode):
        for example in episode:
            length = len(processor.reply_ids(example.reply, example.grammar)[0])
            prompt = processor.prompt(example.prompt, pictures)
            await engine.generate(prompt, Sampling(1.0, length, example.grammar, 0))

    for batch in batches:
        engine.policy.forget_images()
        before, start = engine.batcher.computed_tokens, time.perf_counter()
        await asyncio.gather(*map(play, batch))
        seconds, tokens = time.perf_counter() - start, engine.batcher.computed_tokens - before
        flops = student.forward.shape.flops(tokens, 0, 0, backward=False, lora=True)
        rates.append((flops + tower_flops(student, batch, pictures)) / seconds)
    await engine.close()
    return rates


def report(name, rates, peak):
    shares = [rate / peak for rate in rates[1:]]  # the first batch warms up
    print(
        f"{name}: {statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}) of "
        f"{peak / 1e9:.0f} GFLOPS, on {torch.get_num_threads()} threads"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", help="a folder from `surfrl collect`; by default it explores")
    parser.add_argument("--batches", type=int, default=5)
    parser.add_argument("settings", nargs="*", help="such as model.dtype=float32")
    arguments = parser.parse_args()
    config = load_config(RECIPE, arguments.settings)
    reuse_buffers()  # as every service does
    student = Student(config)
    student.forward.policy.batch_images = True
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder := arguments.episodes):
            folder = f"{scratch}/explored"
            command = [sys.executable, "-m", "surfrl.cli", "collect", "explore", "--config", RECIPE]
            settings = [f"run.dir={folder}", "collect={episodes: 250, tries: 2}"]
            subprocess.run([*command, *settings], check=True, capture_output=True)
        episodes, pictures = episodes_of(folder, config, student.processor)
    size = config.warm_start.batch_size
    batches = [episodes[n * size : (n + 1) * size] for n in range(1 + arguments.batches)]
    for threads in (2, 1):  # as in cloning, and as in reinforcement learning
        torch.set_num_threads(threads)
        peak = matrix_peak(student.forward.dtype)
        report("learner", list(learner_rates(config, student, batches, pictures)), peak)
    report("engine", asyncio.run(engine_rates(config, student, batches, pictures)), peak)


if __name__ == "__main__":
    main()
