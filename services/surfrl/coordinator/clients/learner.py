"""The coordinator's side of the learner: sending batches, and catching it up after a restart."""

import asyncio
import uuid
from collections.abc import Callable, Sequence

import structlog

from surfrl.config.schema import Config
from surfrl.coordinator.batches import Examples
from surfrl.errors import NotReadyError, RunError
from surfrl.host.addresses import split_address
from surfrl.rpc.client import Peer
from surfrl.telemetry import tracing
from surfrl.v1 import learner_pb2 as pb
from surfrl.v1.checkpoints_pb2 import VersionId
from surfrl.v1.common_pb2 import Broadcast
from surfrl.v1.learner_pb2_grpc import LearnerServiceStub

log = structlog.get_logger()

_MAX_RESTARTS = 20  # during one step

Request = tuple[pb.TrainStepRequest, Sequence[str]]  # with the trace contexts of its episodes


class Learner:
    def __init__(
        self,
        config: Config,
        run: str,
        examples: Examples,
        check_model: Callable[[str], None],
        init: VersionId | None = None,
    ) -> None:
        """The learner is sent the whole `config`. `check_model` gets its model's fingerprint."""
        assert config.services.learner
        self._run, self._examples, self._check_model = run, examples, check_model
        self._opening = pb.OpenRunRequest(
            run=run,
            config_json=config.model_dump_json(),
            init=init,
            cloning_steps=examples.cloning_steps,
        )
        self._timeout = config.learner.step_seconds
        self._aiming = config.model.connector_rank and not init  # a trained adapter keeps its aim
        self._peer = Peer("learner", config.services.learner, config.rpc, hold=True)
        self._stub = LearnerServiceStub(self._peer.channel)
        self._version: int | None = None  # where the learner is, if known
        self._lock = asyncio.Lock()
        self._broadcast = Broadcast(
            host=split_address(config.services.learner)[0], nccl=config.inference.receive == "nccl"
        )

    async def request(self, step: int) -> Request:
        examples, traces = await self._examples.of_step(step)
        aims = self._examples.aims() if self._aiming and step == 1 else []
        return pb.TrainStepRequest(run=self._run, step=step, examples=examples, aims=aims), traces

    async def train(
        self, request: pb.TrainStepRequest, traces: Sequence[str]
    ) -> pb.TrainStepResponse:
        """Takes a step, after any that the learner has lost."""
        return await self._reach(request.step, (request, traces))

    async def publish(self, version: int) -> None:
        """Has a version made, or made anew, from the journal's batches."""
        await self._reach(version, None)

    def broadcast(self, receivers: int) -> Broadcast:
        """A new group, for `send` and as many replicas."""
        group = Broadcast(name=uuid.uuid4().hex, size=1 + receivers)
        group.MergeFrom(self._broadcast)
        return group

    async def send(self, version: int, broadcast: Broadcast) -> None:
        request = pb.SendVersionRequest(run=self._run, version=version, broadcast=broadcast)
        await self._peer.call(self._stub.SendVersion, request, timeout=self._timeout, patience=0)

    async def close(self) -> None:
        await self._peer.close()

    async def _reach(self, version: int, last: Request | None) -> pb.TrainStepResponse:
        async with self._lock:
            for _ in range(_MAX_RESTARTS):
                try:
                    return await self._catch_up(version, last)
                except NotReadyError:
                    log.warning("the learner has restarted", step=version)
                    self._version = None
            raise RunError(
                f"The learner restarted {_MAX_RESTARTS} times during step {version}. See its log; "
                "if it runs out of memory, lower learner.micro_batch_tokens."
            )

    async def _catch_up(self, version: int, last: Request | None) -> pb.TrainStepResponse:
        if self._version is None or self._version >= version:
            self._opening.committed = max(0, version - 1)
            opened = await self._peer.call(self._stub.OpenRun, self._opening, timeout=self._timeout)
            self._check_model(opened.model_fingerprint)
            self._version, self._broadcast.port = opened.version, opened.broadcast_port
        result = pb.TrainStepResponse()
        while self._version < version:
            step = self._version + 1
            request, traces = last if last and step == version else await self.request(step)
            with tracing.new_trace("learner step", traces, run=self._run, step=step):
                result = await self._peer.call(self._stub.TrainStep, request, timeout=self._timeout)
            self._version = step
        return result
