"""Calling a service: every call has a deadline, and is repeated while the service is away."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from surfrl.config.rpc import RpcConfig
from surfrl.errors import UnreachableError
from surfrl.rpc import security
from surfrl.rpc.status import error_of
from surfrl.telemetry import tracing

Reply = TypeVar("Reply")

_OPTIONS = [
    ("grpc.max_receive_message_length", 64 * 2**20),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Pings find a dead connection long before the deadline of a slow call does.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Peer:
    """A connection to one service. Make stubs from `channel`, and pass their methods to `call`."""

    def __init__(self, name: str, address: str, config: RpcConfig) -> None:
        self.name, self.address = name, address
        self._patience = config.patience_seconds
        credentials, hooks = security.client_credentials(config), tracing.client_interceptors()
        self.channel = (
            grpc.aio.secure_channel(address, credentials, _OPTIONS, interceptors=hooks)
            if credentials
            else grpc.aio.insecure_channel(address, _OPTIONS, interceptors=hooks)
        )
        token = security.token()
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()

    async def call(
        self,
        method: Callable[..., Awaitable[Reply]],
        request: Any,
        *,
        timeout: float = 60,
        patience: float | None = None,
    ) -> Reply:
        """Calls `method`, allowing each try `timeout` seconds.

        An unanswered call is repeated for `patience` seconds (default `rpc.patience_seconds`).
        Any other failure is raised as the error that the service raised.
        """
        give_up, pause = None, 0.05
        while True:
            try:
                return await method(request, timeout=timeout, metadata=self.metadata)
            except grpc.aio.AioRpcError as failure:
                error = error_of(failure.code(), failure.details() or failure.code().name)
            if not isinstance(error, UnreachableError):
                raise error
            now = time.monotonic()
            give_up = give_up or now + (self._patience if patience is None else patience)
            if now >= give_up:
                raise UnreachableError(
                    f"The {self.name} service at {self.address} does not answer: {error}"
                )
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)

    async def healthy(self, timeout: float = 5) -> bool:
        check = health_pb2_grpc.HealthStub(self.channel).Check
        try:
            reply = await check(health_pb2.HealthCheckRequest(), timeout=timeout)
        except grpc.aio.AioRpcError:
            return False
        return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)

    async def close(self) -> None:
        await self.channel.close()
