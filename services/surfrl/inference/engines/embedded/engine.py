"""The engine that runs torch in this process, with continuous batching."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from surfrl.config.inference import InferenceConfig
from surfrl.errors import RunError
from surfrl.inference.engines.base import Completion, Digests, Probed, Sampling
from surfrl.inference.engines.embedded.batcher import Batcher, Stream
from surfrl.models import hardware, weights
from surfrl.models.distribution import likeliest, next_logprobs
from surfrl.models.grammar import Allowed, is_forced
from surfrl.models.policy import Policy
from surfrl.models.processor import Processor
from surfrl.models.tokens import Ints, Prompt

Result = TypeVar("Result")


class Reply:
    """Tokens that the grammar forces are taken without asking the model, and join its next pass."""

    def __init__(self, processor: Processor, prompt: Prompt, sampling: Sampling) -> None:
        self.stream = Stream(processor.tokens(prompt))
        self.temperature = sampling.temperature or 1.0
        self.allowed: Allowed = None
        self.completion: Completion | None = None
        self._sampling = sampling
        # Under a grammar, another of the model's end tokens could only be a piece of its text.
        self._ends = (processor.end_id,) if sampling.grammar else processor.end_ids
        self._cursor = processor.grammars.start(sampling.grammar)
        self._rng = np.random.default_rng(sampling.seed)
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._kept: list[list[int]] = []
        self._run_ahead(0)

    def sample(self, logprobs: NDArray[np.float32], ids: Ints) -> None:
        """Draws the next token from the model's log-probabilities for `ids`."""
        if self._sampling.truncates:
            places = likeliest(logprobs, self._sampling.top_k, self._sampling.top_p)
            ids, logprobs = ids[places], logprobs[places] - np.logaddexp.reduce(logprobs[places])
        if self._sampling.temperature:
            cumulative = np.exp(logprobs.astype(np.float64)).cumsum()
            choice = cumulative.searchsorted(self._rng.random() * cumulative[-1], side="right")
        else:
            choice = logprobs.argmax()
        known = len(self._ids)
        self._take(int(ids[choice]), float(logprobs[choice]), ids)
        self._run_ahead(known)

    def _take(self, token: int, logprob: float, among: Ints) -> None:
        self._ids.append(token)
        self._logprobs.append(logprob)
        if self._sampling.truncates:
            self._kept.append(among.tolist())
        ended = token in self._ends
        if ended or len(self._ids) >= self._sampling.max_tokens:
            self.completion = Completion(self._ids, self._logprobs, not ended, self._kept)
        else:
            self._cursor.advance(token)

    def _run_ahead(self, known: int) -> None:
        while self.completion is None:
            self.allowed = self._cursor.allowed()
            if self.allowed is None or not is_forced(self.allowed):
                self.stream.tokens = self.stream.tokens.extended(self._ids[known:])
                return
            self._take(int(self.allowed[0]), 0.0, self.allowed)


class EmbeddedEngine:
    """One thread owns the model. Requests join and leave between its passes."""

    def __init__(
        self, settings: InferenceConfig, processor: Processor, deterministic: bool = False
    ) -> None:
        self._processor, device = processor, hardware.pick_device()
        self.policy = Policy(processor, device, hardware.pick_dtype(processor.settings, device))
        # Sums in a batch or after a cached prefix differ in their last bits from sums alone. On
        # the plain path, a model may keep some of a sequence's state in itself.
        self._alone = deterministic or not self.policy.packed
        self.policy.batch_images |= not deterministic
        cache = 0 if self._alone else settings.cache_mib * 2**20
        self.batcher = Batcher(self.policy, settings.batch_tokens, cache)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._waiting: dict[Reply, asyncio.Future[Completion]] = {}
        self._loop: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self.load(None)

    async def generate(self, prompt: Prompt, sampling: Sampling) -> Completion:
        reply = Reply(self._processor, prompt, sampling)
        if reply.completion:
            return reply.completion
        self._waiting[reply] = asyncio.get_running_loop().create_future()
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._work())
        try:
            return await self._waiting[reply]
        finally:
            self._waiting.pop(reply, None)

    async def score(self, prompt: Prompt, ids: Sequence[int]) -> list[float]:
        @torch.no_grad()
        def work() -> list[float]:
            stream = Stream(self._processor.tokens(prompt))
            self.batcher.advance([stream])
            assert stream.state is not None
            logprobs, _ = next_logprobs(stream.state.output[None], self.policy.head, [1.0], [None])
            return logprobs[0, list(ids)].tolist()

        return await self._on_thread(work)

    async def probe(self, prompt: Prompt, ids: Sequence[int]) -> Probed:
        tokens, images = self.batcher.computed_tokens, self.policy.reused_images
        scores = await self.score(prompt, ids)
        computed = self.batcher.computed_tokens - tokens
        return Probed(scores, len(prompt.ids) - computed, self.policy.reused_images - images)

    async def digests(self) -> Digests:
        def work() -> dict[str, str]:
            tensors = weights.version_tensors(self.policy)
            # As a version in bfloat16 stores them, even if this engine computes in float32.
            stored = torch.float32 if self._processor.settings.lora_rank else torch.bfloat16
            return {name: weights.tensor_digest(t.to(stored)) for name, t in tensors.items()}

        return Digests(await self._on_thread(work), comparable=True)

    async def load(self, folder: Path | None) -> None:
        def work() -> None:
            if folder is None:
                weights.load_base(self.policy)
            else:
                weights.load_tensors(weights.version_tensors(self.policy), folder)
            self.policy.weights_changed()
            self.batcher.forget()

        await self._on_thread(work)

    async def close(self) -> None:
        if self._loop:
            self._loop.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _on_thread(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _work(self) -> None:
        while self._waiting:
            await self._pass(list(self._waiting)[: 1 if self._alone else None])

    async def _pass(self, replies: list[Reply]) -> None:
        failure = None
        try:
            await self._on_thread(lambda: self._sample(replies))
        except Exception as error:
            if len(replies) > 1:  # one bad request must not take the others with it
                for reply in replies:
                    await self._pass([reply])
                return
            failure = error
        for reply in replies:
            future = self._waiting.pop(reply, None) if reply.completion or failure else None
            if future and not future.done():
                if reply.completion:
                    future.set_result(reply.completion)
                elif failure:
                    future.set_exception(failure)

    @torch.no_grad()
    def _sample(self, replies: list[Reply]) -> None:
        replies = [reply for reply in replies if not reply.completion]
        self.batcher.advance([reply.stream for reply in replies if not reply.stream.ready])
        ready = [reply for reply in replies if reply.stream.ready]
        if not ready:
            return
        logprobs, ids = next_logprobs(
            torch.stack([reply.stream.state.output for reply in ready if reply.stream.state]),
            self.policy.head,
            [reply.temperature for reply in ready],
            [reply.allowed for reply in ready],
        )
        if logprobs.isnan().any():
            raise RunError("The model's output is not finite. Lower optimizer.learning_rate.")
        for reply, row in zip(ready, logprobs.cpu().numpy(), strict=True):
            reply.sample(row, ids)
