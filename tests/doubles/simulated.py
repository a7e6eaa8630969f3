"""A cluster's browsers, engines, judge and learner as delays, around the real training loop.

Time is virtual, so hours of a cluster take seconds and every result repeats exactly.
"""

import asyncio
import itertools
import math
import random
import selectors
from dataclasses import dataclass, field, replace

from surfrl.config.loading import load_config
from surfrl.coordinator.batches import Examples
from surfrl.coordinator.clients.browsers import Browsers
from surfrl.coordinator.course import Course
from surfrl.coordinator.progress import Progress
from surfrl.coordinator.record import Record
from surfrl.coordinator.rollout.episodes import Runner
from surfrl.coordinator.stages import Meters
from surfrl.errors import RunError, SiteError, UnreachableError, first_cause
from surfrl.runs.inputs import load_inputs
from surfrl.runs.journal import Journal
from surfrl.runs.resume import check_resume
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.checkpoints_pb2 import KIND_WEIGHTS
from surfrl.v1.common_pb2 import Sample
from surfrl.v1.episode_pb2 import (
    CAUSE_JUDGE,
    CAUSE_REWARD,
    OUTCOME_BLOCKED,
    OUTCOME_SCORED,
    OUTCOME_UNSCORED,
)
from surfrl.v1.inference_pb2 import GenerateResponse
from surfrl.v1.learner_pb2 import TrainStepRequest, TrainStepResponse

SETTINGS = [
    "tasks.train=[pixels/colour]",
    "agent.mode=names",
    "tasks.max_steps=30",
    "eval.episodes=0",
]


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it."""

    def __init__(self):
        loop, self._now = self, 0.0

        class Jumping(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "deadlock: nothing is running and no timer is set"
                loop._now += timeout
                return []

        super().__init__(Jumping())

    def time(self):
        return self._now


def in_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)


@dataclass(frozen=True)
class Delays:
    """Medians in seconds, of log-normal delays."""

    reset: float = 3
    act: float = 1.5
    generate: float = 2
    judge: float = 8
    spread: float = 0.6  # the deviation of the logarithm
    stalls: float = 0  # the share of browser calls that take their whole 30 s
    train: float = 0.15  # for each episode of a batch; steady
    load: float = 2  # steady
    ending: float = 0.1  # the chance that an episode ends at each step


@dataclass
class Cluster:
    """Stands for every service but the coordinator."""

    delays: Delays = Delays()
    pages: int = 128
    engine_slots: int = 10_000
    seed: int = 0
    crashes: float = 0  # the chance that an action loses its page
    # From the page's seed and how often that page has been scored: a reward, "blocked", or None
    # for a reward function that fails.
    verdict: object = lambda page, count: count % 2
    site_down: object = lambda website, now: False
    judge_down: object = lambda now: False
    address: str = "simulated"
    version: int = 0
    leases: dict = field(default_factory=dict)  # to their websites
    trained: dict = field(default_factory=dict)

    def __post_init__(self):
        self.rng, self._names, self._scored = random.Random(self.seed), itertools.count(), {}
        self._slots = asyncio.Semaphore(self.engine_slots)
        self.journal = self.record = self.examples = None
        self.published, self.requests = set(), {}

    async def wait(self, median, stalls=0):
        delay = median * math.exp(self.rng.gauss(0, self.delays.spread))
        await asyncio.sleep(30 if self.rng.random() < stalls else min(delay, 30 if stalls else 120))

    def _observation(self, **more):
        button = pb.Element(mark=1, role="button", name="Next")
        return pb.Observation(screenshot=f"{next(self._names):064x}", elements=[button], **more)

    async def _check_site(self, website):
        if self.site_down(website, asyncio.get_running_loop().time()):
            await asyncio.sleep(0.05)
            raise SiteError(f"{website} answered 503.")

    async def open_lease(self, request):
        await self._check_site(request.website)
        self.leases[lease := str(next(self._names))] = request.website
        assert len(self.leases) <= self.pages
        await self.wait(self.delays.reset, self.delays.stalls)
        return pb.OpenLeaseResponse(lease=lease, observation=self._observation(), instruction="Go")

    async def perform_action(self, request):
        await self.wait(self.delays.act, self.delays.stalls)
        await self._check_site(self.leases[request.lease])
        if self.rng.random() < self.crashes:
            raise RunError("The page crashed.")
        ended = {"reward": 0} if self.rng.random() < self.delays.ending else {}
        return pb.PerformActionResponse(observation=self._observation(**ended))

    async def close_lease(self, request):
        self.leases.pop(request.lease, None)

    async def get_capacity(self, request):
        return pb.GetCapacityResponse(capacity=self.pages)

    async def reply(self, question):
        async with self._slots:
            version = self.version
            await self.wait(self.delays.generate)
        shown = [question.observation.screenshot]
        sample = Sample(token_ids=[1], logprobs=[-1], version=version, images=shown)
        return GenerateResponse(text="Next", sample=sample)

    async def start(self):
        if self.judge_down(asyncio.get_running_loop().time()):
            raise UnreachableError("The judge answered 503.")

    def selectors(self, task):
        return None

    async def score(self, task, episode, page, screenshots):
        await self.wait(self.delays.judge)
        episode.outcome, episode.failure = OUTCOME_UNSCORED, ""
        if self.judge_down(asyncio.get_running_loop().time()):
            episode.cause, episode.failure = CAUSE_JUDGE, "The judge answered 503."
            return
        count = self._scored[episode.seed] = self._scored.get(episode.seed, -1) + 1
        verdict = self.verdict(episode.seed, count)
        if verdict is None:
            episode.cause, episode.failure = CAUSE_REWARD, "The reward function failed."
        elif verdict == "blocked":
            episode.outcome = OUTCOME_BLOCKED
        else:
            episode.outcome, episode.reward = OUTCOME_SCORED, verdict

    def usage(self):
        return {}

    async def publish(self, version):
        self.published.add(version)

    async def request(self, step):
        examples, traces = await self.examples.of_step(step)
        return TrainStepRequest(step=step, examples=examples), traces

    async def train(self, request, traces):
        step, batch = request.step, self.journal.batch(request.step)
        assert self.trained.setdefault(step, batch) == batch, "a step changed its batch"
        await asyncio.sleep(self.delays.train * len(batch))
        self.published.add(step)
        self.requests[step] = request
        samples = [*(example.sample for example in request.examples), *request.fresh]
        comparable = any(sample.version == step - 1 for sample in samples)
        return TrainStepResponse(
            tokens=len(request.examples), logprob_gap=0 if comparable else None
        )

    async def load(self, version):
        await asyncio.sleep(self.delays.load)
        self.version = version

    async def versions(self, run, kind):
        return sorted(self.published) if kind == KIND_WEIGHTS else []

    async def prune(self, run, versions, blobs, grace_seconds):
        self.published -= {each.number for each in versions if each.kind == KIND_WEIGHTS}

    async def close(self):
        pass


async def train(cluster, folder, *overrides, on_step=lambda step: None):
    """Runs, or resumes, the real course of a run in `folder`. Gives the metrics' lines."""
    settings = [*SETTINGS, f"run.dir={folder}", "services.checkpoints=simulated:1", *overrides]
    config = load_config(None, settings)
    inputs = replace(load_inputs(config, evaluate=False), scorer=cluster)
    resumption = check_resume(config, inputs.contents, evaluate=False)
    folder.mkdir(exist_ok=True)
    journal = cluster.journal = Journal(folder, write=True)
    record = cluster.record = Record(config, journal, inputs, resumption, evaluate=False)
    commit, meters = record.commit, Meters()
    record.commit = lambda step, metrics: (commit(step, metrics), on_step(step))
    browsers = Browsers([cluster], "run", 900, meters)
    cluster.examples = Examples(
        journal, inputs.algorithm, inputs.agent, record.summary.cloning_steps
    )
    cluster.leases.clear()
    await browsers.start()
    runner = cluster.runner = Runner(
        run="run",
        settings=config.rollout,
        patience=config.rpc.patience_seconds,
        agent=inputs.agent,
        player=cluster,
        scorer=cluster,
        browsers=browsers,
        screenshots=None,
        journal=journal,
        meters=meters,
        warn=record.warn,
    )
    try:
        await Course(config, inputs, runner, cluster, cluster, cluster, record, Progress()).run()
    except ExceptionGroup as error:
        raise first_cause(error) from None
    finally:
        await browsers.close()
        record.finish()
    return record.lines
