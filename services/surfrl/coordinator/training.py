"""The training loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

import structlog

from surfrl.coordinator.batches import BatchSource, Gathered, images_of
from surfrl.coordinator.clients.learner import Learner
from surfrl.coordinator.clients.replicas import Route
from surfrl.coordinator.failures import EpisodeError
from surfrl.coordinator.progress import Progress
from surfrl.coordinator.record import Record
from surfrl.coordinator.rollout.episodes import Runner
from surfrl.coordinator.rollout.players import Turn
from surfrl.coordinator.rollout.seeds import derived_seed
from surfrl.errors import DamagedError, NotFoundError, RunError, TooLongError
from surfrl.v1.common_pb2 import Sample
from surfrl.v1.episode_pb2 import EpisodeStep
from surfrl.v1.learner_pb2 import Example, TrainStepResponse

log = structlog.get_logger()

_ENOUGH_CHOICES = 8  # tokens of the current version that the gap can be measured on
_FRESH_REPLIES, _FRESH_TOKENS = 4, 32
_FRESH_EPISODES = 16  # the newest, whose prompts fresh replies answer
_OPTIONAL_METRICS = ("logprob_gap", "entropy", "kl", "peak_share")


@dataclass
class Training:
    runner: Runner
    learner: Learner
    hand_over: Callable[[int], Awaitable[None]]  # a version, before the learner goes on from it
    load: Callable[[int], Coroutine[None, None, None]]  # has a version served
    record: Record
    progress: Progress
    after_serving: Callable[[int], Awaitable[None]]  # validates a version, and prunes older ones
    deadline: float | None = None  # in the event loop's time

    async def run(self, source: BatchSource) -> None:
        """Trains from the last committed step, whose version is being served, to the source's last
        step or the deadline."""
        done = len(self.record.lines)
        self.progress.begin("train", done, source.last_step)
        self.runner.meters.restart()
        log.info("training begins", step=done + 1, wall_seconds=self.record.seconds())
        async with asyncio.TaskGroup() as background:
            episodes = background.create_task(source.run())
            loading = serving = None
            for step in range(done + 1, source.last_step + 1):
                if (gathered := await self._gather(source, step)) is None:
                    break
                await self.progress.unpaused.wait()
                result = await self._learn(step, loading, source.waiting())
                self.record.commit(step, self._metrics(gathered, result))
                self.progress.done = step
                if gathered.dead_end:
                    raise RunError(f"The run cannot advance: {gathered.dead_end}")
                if serving:
                    await serving
                await self.hand_over(step)
                loading = background.create_task(self.load(step))
                serving = background.create_task(self._serve(source, step, loading))
            episodes.cancel()

    async def _gather(self, source: BatchSource, step: int) -> Gathered | None:
        """None once the time is up. A learner step that has begun always ends."""
        if self.deadline is not None and asyncio.get_running_loop().time() >= self.deadline:
            return None
        try:
            async with asyncio.timeout_at(self.deadline) as budget:
                return await source.gather(step)
        except TimeoutError:
            if budget.expired():
                return None
            raise

    async def _learn(
        self, step: int, loading: Awaitable[None] | None, waiting: Sequence[int]
    ) -> TrainStepResponse:
        request, traces = await self.learner.request(step)
        request.next_images.extend(await images_of(self.runner.journal, waiting))
        sampled = step > self.record.summary.cloning_steps
        if sampled and _choices(request.examples, step - 1) < _ENOUGH_CHOICES:
            if loading:
                await loading
            request.fresh.extend(await self._fresh_samples(step))
        with self.runner.meters.learner:
            result = await self.learner.train(request, traces)
        if result.damaged_images:
            self.record.warn(
                "Some stored screenshots are missing or damaged. The episode steps that show them "
                "were left out; `skipped_examples` in metrics.jsonl counts them."
            )
        if sampled and result.tokens and not result.HasField("logprob_gap"):
            self.record.warn("In some steps no reply had a choice, so logprob_gap is unknown.")
        return result

    async def _serve(self, source: BatchSource, version: int, loading: Awaitable[None]) -> None:
        await loading
        source.served(version)
        await self.after_serving(version)

    async def _fresh_samples(self, step: int) -> list[Sample]:
        """Short replies under the version that the learner holds, to recent episodes' prompts.

        They let it compare itself with the sampler, however stale the batch is.
        """
        journal, prompts = self.runner.journal, []
        samples: list[Sample] = []
        for episode in map(journal.episode, journal.newest_scored("train", _FRESH_EPISODES)):
            # The first step's prompt is the shortest. One whose reply was forced tells nothing.
            chosen = [
                index for index, each in enumerate(episode.steps) if any(each.sample.logprobs)
            ]
            prompts.append((not chosen, episode, min(chosen, default=0)))
        prompts.sort(key=lambda prompt: prompt[0])
        while prompts and not samples:
            some, prompts = prompts[:_FRESH_REPLIES], prompts[_FRESH_REPLIES:]
            asking = [
                self._sample(
                    each.instruction, each.steps[: index + 1], (step, len(prompts), number)
                )
                for number, (_, each, index) in enumerate(some)
            ]
            samples = [sample for sample in await asyncio.gather(*asking) if sample is not None]
        return samples

    async def _sample(
        self, instruction: str, steps: Sequence[EpisodeStep], place: object
    ) -> Sample | None:
        """Another reply in place of the last step's; None if its prompt can no longer be used."""
        settings, observation = self.runner.settings, steps[-1].observation
        turn = Turn(
            self.runner.agent.messages(instruction, steps[:-1], observation),
            observation,
            settings.temperature,
            min(settings.max_tokens, _FRESH_TOKENS),
            derived_seed("fresh", place),
            Route(),
        )
        try:
            return (await self.runner.player.reply(turn)).sample
        except (EpisodeError, DamagedError, NotFoundError, TooLongError):
            return None

    def _metrics(self, gathered: Gathered, result: TrainStepResponse) -> dict[str, Any]:
        summary = self.record.summary
        summary.stages = self.runner.meters.report(self.runner.browsers.capacity)
        known = {field.name: value for field, value in result.ListFields()}
        return {
            "episodes": summary.episodes + gathered.episodes,
            **gathered.metrics,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            **{name: known.get(name) for name in _OPTIONAL_METRICS},
            "learning_rate": result.learning_rate,
            "tokens": result.tokens,
            "tokens_per_second": result.tokens_per_second,
            "skipped_examples": result.skipped_examples,
            **{f"busy_{name}": share for name, share in summary.stages.busy.items()},
        }


def _choices(examples: Sequence[Example], version: int) -> int:
    """The tokens that this version sampled. One that the grammar forced has log-probability 0."""
    current = (each.sample for each in examples if each.sample.version == version)
    return sum(logprob != 0 for sample in current for logprob in sample.logprobs)
