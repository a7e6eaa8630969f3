"""Simulated: one real coordinator process, journal and store, with 4,096 episodes in flight.

Browsers, inference and the learner are gRPC servers in this process that only wait, with
long-tailed delays. The figure is episode steps per second of the coordinator's own CPU time.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import random
import tempfile

import psutil
import uvloop

from surfrl.config.rpc import RpcConfig
from surfrl.rpc.client import Peer
from surfrl.rpc.server import Service, serving
from surfrl.v1 import (
    browsers_pb2,
    browsers_pb2_grpc,
    coordinator_pb2,
    coordinator_pb2_grpc,
    inference_pb2,
    inference_pb2_grpc,
    learner_pb2,
    learner_pb2_grpc,
)
from surfrl.v1.common_pb2 import Sample
from tests.processes import service

IN_FLIGHT = 4096
ELEMENTS = [browsers_pb2.Element(mark=n, role="link", name=f"Item {n}") for n in range(1, 21)]
SAMPLE = Sample(prompt_ids=range(1000, 2000), token_ids=range(30), logprobs=[-1] * 30)


class World(
    browsers_pb2_grpc.BrowsersServiceServicer,
    inference_pb2_grpc.InferenceServiceServicer,
    learner_pb2_grpc.LearnerServiceServicer,
):
    def __init__(self, ending):
        self.rng, self.names, self.ending = random.Random(0), itertools.count(), ending
        self.version = self.steps = self.leased = self.most_leased = self.episodes = 0

    async def wait(self):
        await asyncio.sleep(min(20, math.exp(self.rng.gauss(0, 0.7))))

    def observation(self):
        return browsers_pb2.Observation(screenshot=f"{next(self.names):064x}", elements=ELEMENTS)

    async def GetCapacity(self, request, context):
        return browsers_pb2.GetCapacityResponse(capacity=IN_FLIGHT)

    async def OpenLease(self, request, context):
        self.leased += 1
        self.most_leased = max(self.most_leased, self.leased)
        await self.wait()
        lease = str(next(self.names))
        return browsers_pb2.OpenLeaseResponse(lease=lease, observation=self.observation())

    async def PerformAction(self, request, context):
        await self.wait()
        self.steps += 1
        ended = browsers_pb2.Observation(reward=self.rng.choice([-1, 1]))
        seen = ended if self.rng.random() < self.ending else self.observation()
        return browsers_pb2.PerformActionResponse(observation=seen)

    async def CloseLease(self, request, context):
        self.leased, self.episodes = self.leased - 1, self.episodes + 1
        return browsers_pb2.CloseLeaseResponse()

    async def Generate(self, request, context):
        reply = inference_pb2.GenerateResponse(text=self.rng.choice(ELEMENTS).name, sample=SAMPLE)
        reply.sample.version = self.version
        await self.wait()
        return reply

    async def LoadVersion(self, request, context):
        self.version = request.version
        return inference_pb2.LoadVersionResponse()

    async def OpenRun(self, request, context):
        return learner_pb2.OpenRunResponse()

    async def TrainStep(self, request, context):
        await asyncio.sleep(0.1)
        return learner_pb2.TrainStepResponse()


async def measure(episodes, length):
    world, rpc = World(1 / length), RpcConfig()
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        store = stack.enter_context(service("checkpoints", f"checkpoints.url={folder}/store"))
        settings = [f"run.dir={folder}/run", f"services.checkpoints={store.address}"]
        for name, stubs in (
            ("Browsers", browsers_pb2_grpc),
            ("Inference", inference_pb2_grpc),
            ("Learner", learner_pb2_grpc),
        ):
            register = getattr(stubs, f"add_{name}ServiceServicer_to_server")
            served = serving(Service(f"surfrl.v1.{name}Service", world, register, 2**30), rpc, 0)
            settings += [
                f"services.{name.lower()}=127.0.0.1:{await stack.enter_async_context(served)}"
            ]
        settings += ["tasks={train: [pixels/colour], max_steps: 30}", "agent.mode=names"]
        settings += ["eval.episodes=0", "run.steps=100000"]
        settings += [
            f"rollout={{concurrency: {IN_FLIGHT}, groups_per_step: 128, max_staleness: 16}}"
        ]
        running = stack.enter_context(service("coordinator", *settings))
        process, peer = psutil.Process(running.process.pid), Peer("", running.address, rpc)
        if hasattr(process, "cpu_affinity"):
            core = process.cpu_affinity()[-1]
            for thread in process.threads():
                psutil.Process(thread.id).cpu_affinity([core])
        stub = coordinator_pb2_grpc.CoordinatorServiceStub(peer.channel)
        await peer.call(stub.StartRun, coordinator_pb2.StartRunRequest())
        marks = []
        for part in range(1, 11):
            while world.episodes < episodes * part / 10:
                await asyncio.sleep(1)
                run = (await peer.call(stub.GetRun, coordinator_pb2.GetRunRequest())).run
                assert run.status == coordinator_pb2.STATUS_RUNNING, run.reason
            now = asyncio.get_running_loop().time()
            marks.append((world.steps, sum(process.cpu_times()[:2]), now))
            line = f"{world.episodes:7} episodes: {process.memory_info().rss / 2**20:4.0f} MiB"
            if len(marks) > 1:
                steps, cpu, wall = (new - old for new, old in zip(*marks[:-3:-1], strict=True))
                line += f", {steps / cpu:5.0f} steps per CPU second, {steps / wall:5.0f} per second"
            print(line, flush=True)
        print(f"At most {world.most_leased} episodes held a page at once.")
        await peer.call(stub.StopRun, coordinator_pb2.StopRunRequest())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--length", type=float, default=10, help="mean steps of an episode")
    arguments = parser.parse_args()
    uvloop.run(measure(arguments.episodes, arguments.length))
