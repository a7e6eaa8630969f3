"""LearnerService. The first rank serves it, and passes each request on to the others."""

import asyncio
import contextlib
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import structlog

from surfrl.errors import BusyError, SurfrlError
from surfrl.learner.ranks import Ranks
from surfrl.learner.trainer import Trainer
from surfrl.v1 import learner_pb2 as pb
from surfrl.v1.learner_pb2_grpc import LearnerServiceServicer

log = structlog.get_logger()

Reply = TypeVar("Reply")

MAX_REQUEST_BYTES = 2**29
_MAX_WAITING = 8
_OPEN, _TRAIN, _SEND = b"o", b"t", b"s"


class LearnerServer(LearnerServiceServicer):
    def __init__(self, trainer: Trainer, ranks: Ranks, thread: ThreadPoolExecutor) -> None:
        self._trainer, self._ranks, self._thread = trainer, ranks, thread
        self._waiting = 0

    async def OpenRun(self, request: pb.OpenRunRequest, context: Any) -> pb.OpenRunResponse:
        return await self._everywhere(_OPEN, self._trainer.open, request)

    async def TrainStep(self, request: pb.TrainStepRequest, context: Any) -> pb.TrainStepResponse:
        return await self._everywhere(_TRAIN, self._trainer.train, request)

    async def SendVersion(
        self, request: pb.SendVersionRequest, context: Any
    ) -> pb.SendVersionResponse:
        return await self._everywhere(_SEND, self._trainer.send, request)

    async def _everywhere(self, tag: bytes, method: Callable[[Any], Reply], request: Any) -> Reply:
        def work() -> Reply:
            try:
                if self._ranks.size > 1:
                    self._ranks.broadcast(tag + request.SerializeToString())
                return method(request)
            except Exception as error:
                if self._ranks.size > 1 and not isinstance(error, SurfrlError):
                    log.exception("the ranks are out of step")
                    os._exit(1)  # torchrun then ends the others
                raise

        if self._waiting >= _MAX_WAITING:
            raise BusyError("Too many requests are waiting for the learner.")
        self._waiting += 1
        try:
            traced = contextvars.copy_context().run  # so that the thread's logs name the trace
            return await asyncio.get_running_loop().run_in_executor(self._thread, traced, work)
        finally:
            self._waiting -= 1


def follow(trainer: Trainer, ranks: Ranks) -> None:
    """What the other ranks do. The first one reports the errors that they all share."""
    while True:
        message = ranks.broadcast()
        with contextlib.suppress(SurfrlError):
            if message[:1] == _OPEN:
                trainer.open(pb.OpenRunRequest.FromString(message[1:]))
            elif message[:1] == _SEND:
                trainer.send(pb.SendVersionRequest.FromString(message[1:]))
            else:
                trainer.train(pb.TrainStepRequest.FromString(message[1:]))
