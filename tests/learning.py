"""The embedded engine and the learner's parts, wired together in one process."""

import asyncio
import contextlib

import torch

from surfrl.config.loading import load_config
from surfrl.inference.engines import make_engine
from surfrl.inference.engines.base import Sampling
from surfrl.learner.batches import make_item
from surfrl.learner.forward import Forward
from surfrl.learner.ranks import Ranks
from surfrl.learner.shards import Shards
from surfrl.learner.trainer import Trainer
from surfrl.learner.updates import Minibatch, Updater
from surfrl.models import weights
from surfrl.models.processor import Processor
from surfrl.store.client import Store
from surfrl.v1.common_pb2 import Sample
from surfrl.v1.learner_pb2 import Example, OpenRunRequest, TrainStepRequest
from tests.models import CPU

TINY = ["model.name=tiny-smolvlm", "model.dtype=float32", "model.image_side=128"]
ONE_THREAD = ["learner.threads=1", "inference.threads=1"]


def tiny_config(*overrides):
    return load_config(None, [*TINY, *ONE_THREAD, *overrides])


async def start_engine(config):
    engine = make_engine(config, Processor(config.model))
    await engine.start()
    return engine


async def sample(engine, prompt, seed, temperature=1.0, grammar="", max_tokens=6, **top):
    sampling = Sampling(temperature, max_tokens, grammar, seed, **top)
    completion = await engine.generate(prompt, sampling)
    return Sample(
        prompt_ids=prompt.ids,
        images=[picture.digest for picture in prompt.pictures],
        token_ids=completion.ids,
        logprobs=completion.logprobs,
        temperature=temperature,
        grammar=grammar,
        kept_counts=map(len, completion.kept),
        kept_ids=[token for kept in completion.kept for token in kept],
    )


def written(prompt, ids, logprob=-6.0, version=0):
    """A sample that no engine made."""
    return Sample(
        prompt_ids=prompt.ids,
        images=[picture.digest for picture in prompt.pictures],
        token_ids=ids,
        logprobs=[logprob] * len(ids),
        temperature=1,
        version=version,
    )


class Student:
    def __init__(self, config):
        self.processor, ranks = Processor(config.model), Ranks(CPU)
        self.forward = Forward(config.learner, self.processor, ranks)
        weights.load_base(self.forward.policy)
        self.updater = Updater(config, self.forward, ranks)

    def minibatch(self, samples, advantages, prompts):
        pictures = {picture.digest: picture for prompt in prompts for picture in prompt.pictures}
        items = [
            make_item(Example(sample=each, advantage=advantage), self.processor, pictures)
            for each, advantage in zip(samples, advantages, strict=True)
        ]
        return Minibatch(items, sum(len(each.token_ids) for each in samples))

    def gradient(self, mini):
        self.updater.plan([mini])
        self.updater.accumulate(mini, self.updater.objective(1))
        return torch.cat(
            [p.grad.flatten() for p in self.forward.parameters() if p.grad is not None]
        )


class Course:
    """The whole learner but for its socket, with a real store."""

    def __init__(self, config, store, run, scratch):
        self.config, self.store, self.run, ranks = config, store, run, Ranks(CPU)
        scratch.mkdir()
        shards = Shards(store, ranks, asyncio.get_running_loop())
        self.trainer, self.processor = (
            Trainer(config, ranks, shards, scratch),
            Processor(config.model),
        )

    async def open(self, **fields):
        request = OpenRunRequest(run=self.run, config_json=self.config.model_dump_json(), **fields)
        return (await asyncio.to_thread(self.trainer.open, request)).version

    async def train(self, step, examples=(), **more):
        request = TrainStepRequest(run=self.run, step=step, examples=examples, **more)
        return await asyncio.to_thread(self.trainer.train, request)


@contextlib.asynccontextmanager
async def course_of(store_address, folder, *overrides):
    """Its run is named after the folder."""
    config = tiny_config(*overrides)
    store = Store(store_address, config.rpc)
    course = Course(config, store, folder.name.replace("_", "-").lower(), folder / "learner")
    try:
        yield course
    finally:
        await asyncio.to_thread(course.trainer._close_run)
        await store.close()
