"""The inference replicas: routing, overload, rolling updates and recovery."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence

import structlog

from surfrl.config.model import ModelConfig
from surfrl.config.rpc import RpcConfig
from surfrl.coordinator.clients.learner import Learner
from surfrl.coordinator.clients.throttle import Throttle
from surfrl.coordinator.failures import EpisodeError
from surfrl.errors import (
    BusyError,
    DamagedError,
    InputError,
    NotFoundError,
    NotReadyError,
    RunError,
    SurfrlError,
    UnreachableError,
)
from surfrl.rpc import discovery
from surfrl.rpc.client import Peer
from surfrl.store.relay import relay_routes
from surfrl.v1 import inference_pb2 as pb
from surfrl.v1.episode_pb2 import CAUSE_TASK
from surfrl.v1.inference_pb2_grpc import InferenceServiceStub

log = structlog.get_logger()

_CALL_SECONDS = 900
_PAUSE_SECONDS = 0.2
_WAVES = 4  # an update holds back at most this part of the replicas, or one


class Route:
    """Keeps the episodes that share it on the replica that has their prefix cached."""

    replica: "_Replica | None" = None


class _Replica:
    def __init__(self, address: str, rpc: RpcConfig) -> None:
        self.peer = Peer("inference", address, rpc, hold=True)
        self.stub = InferenceServiceStub(self.peer.channel)
        self.throttle = Throttle()
        self.routes: weakref.WeakSet[Route] = weakref.WeakSet()
        self.up = False
        self.reviving: asyncio.Task[None] | None = None

    async def close(self) -> None:
        if self.reviving:
            self.reviving.cancel()
        await self.peer.close()


class Replicas:
    def __init__(
        self,
        addresses: Sequence[str],
        rpc: RpcConfig,
        model: ModelConfig,
        run: str,
        repair: Callable[[int], Awaitable[None]],
        check_model: Callable[[str], None],
    ) -> None:
        """`repair` has a damaged version published again. `check_model` gets the fingerprint of
        each replica's model."""
        self._addresses, self._rpc, self._model, self._run = addresses, rpc, model, run
        self._repair, self._check_model = repair, check_model
        self._all: list[_Replica] = []
        self._watching: asyncio.Task[None] | None = None
        self._target: int | None = None
        self._served = 0
        self._failure: SurfrlError | None = None
        self._last_cause = ""

    @property
    def version(self) -> int:
        """The last that was asked for."""
        return self._target or 0

    async def load(self, version: int | None) -> None:
        """Returns once every replica that answers has proven the version, and at least one has."""
        self._target = version
        if self._watching is None:
            await self._rediscover()
            self._watching = asyncio.create_task(self._keep_discovering())
        live = [replica for replica in self._all if replica.up]
        if len(live) > 1:
            routes = relay_routes([replica.peer.address for replica in live])
            await asyncio.gather(*(self._update(each, routes[each.peer.address]) for each in live))
        size = max(1, len(live) // _WAVES)
        for start in range(0, len(live), size):
            await asyncio.gather(*map(self._update, live[start : start + size]))
        for replica in self._all:
            if not replica.up:
                self._revive(replica)
        await self._pick(Route())
        self._served = version or 0

    async def receive(self, version: int, learner: Learner) -> None:
        """Has the learner send its newest version to the replicas that are up. Whether that works
        or raises, `load` must follow."""
        if not (live := [replica for replica in self._all if replica.up]):
            return
        group = learner.broadcast(len(live))
        async with asyncio.TaskGroup() as members:
            members.create_task(learner.send(version, group))
            for rank, replica in enumerate(live, 1):
                request = pb.ReceiveVersionRequest(
                    run=self._run, version=version, broadcast=group, rank=rank
                )
                method, call = replica.stub.ReceiveVersion, replica.peer.call
                members.create_task(call(method, request, timeout=_CALL_SECONDS, patience=0))

    async def generate(self, request: pb.GenerateRequest, route: Route) -> pb.GenerateResponse:
        request.run = self._run
        patience, give_up = self._rpc.patience_seconds, None
        while True:
            replica = await self._pick(route)
            request.min_version = self._served
            async with replica.throttle:
                try:
                    reply: pb.GenerateResponse = await replica.peer.call(
                        replica.stub.Generate, request, timeout=_CALL_SECONDS, patience=0
                    )
                except BusyError as error:
                    replica.throttle.refused()
                    cause: SurfrlError = error
                except (UnreachableError, NotReadyError) as error:
                    self._revive(replica)
                    cause = error
                except InputError as error:  # such as a page whose grammar is beyond the limit
                    raise EpisodeError(CAUSE_TASK, error) from None
                else:
                    replica.throttle.accepted()
                    return reply
            give_up = give_up or time.monotonic() + patience
            if time.monotonic() > give_up:
                raise RunError(f"Inference refused one request for {patience:g} s: {cause}")
            if not replica.throttle.used:  # no reply is coming that would make room
                await asyncio.sleep(_PAUSE_SECONDS)

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        for replica in self._all:
            await replica.close()

    async def _keep_discovering(self) -> None:
        while True:
            await asyncio.sleep(discovery.INTERVAL_SECONDS)
            await self._rediscover()

    async def _rediscover(self) -> None:
        """A replica goes once it is both unlisted and down, so a failed lookup drops none."""
        listed = await discovery.discover(self._addresses)
        known = {replica.peer.address for replica in self._all}
        for address in listed:
            if address not in known:
                self._all.append(_Replica(address, self._rpc))
                self._revive(self._all[-1])
        for replica in list(self._all):
            if replica.peer.address not in listed and not replica.up:
                self._all.remove(replica)
                await replica.close()

    async def _pick(self, route: Route) -> _Replica:
        give_up = time.monotonic() + self._rpc.patience_seconds
        while not self._failure and not (route.replica and route.replica.up):
            if live := [replica for replica in self._all if replica.up]:
                if route.replica:
                    route.replica.routes.discard(route)
                route.replica = min(live, key=lambda each: (len(each.routes), each.throttle.used))
                route.replica.routes.add(route)
            elif time.monotonic() > give_up:
                raise UnreachableError(f"No inference replica is up. {self._last_cause}")
            else:
                await asyncio.sleep(_PAUSE_SECONDS / 4)
        if self._failure:
            raise self._failure
        assert route.replica
        return route.replica

    async def _update(self, replica: _Replica, relays: Sequence[str] = ()) -> None:
        try:
            await self._send(replica, self._target, relays)
        except (UnreachableError, NotReadyError, BusyError):
            self._revive(replica)

    async def _send(
        self, replica: _Replica, version: int | None, relays: Sequence[str] = ()
    ) -> None:
        """With `relays`, the replica only downloads the version, through them."""
        request = pb.LoadVersionRequest(
            run=self._run,
            version=version,
            model_json=self._model.model_dump_json(),
            fetch_only=bool(relays),
            relays=relays,
        )
        method, call = replica.stub.LoadVersion, replica.peer.call
        try:
            loaded = await call(method, request, timeout=_CALL_SECONDS, patience=0)
        except (DamagedError, NotFoundError) as error:
            log.warning("a version is damaged", version=version, cause=str(error))
            if version is None:
                raise
            await self._repair(version)
            loaded = await call(method, request, timeout=_CALL_SECONDS, patience=0)
        self._check_model(loaded.model_fingerprint)

    def _revive(self, replica: _Replica) -> None:
        replica.up = False
        if replica.reviving is None or replica.reviving.done():
            replica.reviving = asyncio.create_task(self._catch_up(replica))

    async def _catch_up(self, replica: _Replica) -> None:
        while not replica.up and replica in self._all:
            version = self._target
            try:
                await self._send(replica, version)
                replica.up = version == self._target
                log.info("replica joined", address=replica.peer.address, version=version)
            except (UnreachableError, NotReadyError, BusyError) as error:
                self._last_cause = str(error)
                await asyncio.sleep(_PAUSE_SECONDS)
            except SurfrlError as error:
                self._failure = error
                return
