"""How a version's full weights get from this service into SGLang or vLLM.

`inference.transfer` names a transport. Whichever it is, the probes prove the result.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from safetensors import safe_open

from surfrl.config.plugins import load_named
from surfrl.config.schema import Config
from surfrl.errors import InputError
from surfrl.inference.engines.server import Endpoint, EndpointError
from surfrl.models import broadcasts

if TYPE_CHECKING:
    from surfrl.inference.engines.external import ExternalEngine

TRANSPORTS = {"folder": f"{__name__}:Folder", "broadcast": f"{__name__}:Broadcast"}

_BUCKET_BYTES = 2**29  # the engine holds one bucket beside its weights


class Transport(Protocol):
    """Made with the service's settings. It raises InputError for those that it cannot serve."""

    async def send(self, engine: "ExternalEngine", folder: Path) -> None:
        """Returns once the engine, which has no request in flight, holds the folder's tensors."""


def make_transport(config: Config) -> Transport:
    kind = load_named(config.inference.transfer, TRANSPORTS, "inference.transfer")
    transport: Transport = kind(config)
    return transport


class Folder:
    """The engine reads the folder that was fetched from the store."""

    def __init__(self, config: Config) -> None:
        pass

    async def send(self, engine: "ExternalEngine", folder: Path) -> None:
        await engine.read_weights(folder)


class Broadcast:
    """Over torch.distributed, for an SGLang that cannot see this machine's disk.

    The group is gloo's, which takes tensors in CPU memory to an engine's GPUs, so the service needs
    no GPU of its own.
    """

    def __init__(self, config: Config) -> None:
        if config.model.lora_rank:
            raise InputError("inference.transfer=broadcast sends full weights: model.lora_rank=0.")
        self._host = broadcasts.own_host(config.rpc)
        self._receivers = config.inference.tensor_parallel

    async def send(self, engine: "ExternalEngine", folder: Path) -> None:
        await _broadcast(engine.server, folder, self._host, self._receivers)


async def _broadcast(server: Endpoint, folder: Path, host: str, receivers: int) -> None:
    """The engine connects to `host`, and is the group's ranks from 1 on."""
    name, size = uuid.uuid4().hex, 1 + receivers
    store = broadcasts.open_meeting(host)
    invitation = {
        "master_address": host,
        "master_port": store.port,
        "rank_offset": 1,
        "world_size": size,
        "group_name": name,
        "backend": "gloo",
    }
    try:
        group, _ = await asyncio.gather(
            asyncio.to_thread(_join, store, name, host, size),
            server.post("/init_weights_update_group", invitation),
        )
        await server.post("/begin_weight_update")
        buckets = _buckets(folder)
        while bucket := await asyncio.to_thread(next, buckets, None):
            contents = {
                "names": list(bucket),
                "dtypes": [str(each.dtype).removeprefix("torch.") for each in bucket.values()],
                "shapes": [list(each.shape) for each in bucket.values()],
                "group_name": name,
            }
            await asyncio.gather(
                asyncio.to_thread(_send, group, bucket),
                server.post("/update_weights_from_distributed", contents),
            )
        await server.post("/end_weight_update")
    except (EndpointError, RuntimeError) as error:
        with contextlib.suppress(EndpointError):  # an open session would refuse the next update
            await server.post("/end_weight_update")
        if isinstance(error, EndpointError):
            raise
        raise EndpointError(None, f"the broadcast from {host} failed: {error}") from None
    finally:
        with contextlib.suppress(EndpointError):
            await server.post("/destroy_weights_update_group", {"group_name": name})


def _join(store: Any, name: str, host: str, size: int) -> Any:
    for prefix in (name, f"{name}/", "cpu/"):  # SGLang's own, then the two that torch adds
        store = broadcasts.dist.PrefixStore(prefix, store)
    return broadcasts.gloo_group(store, 0, size, host)


def _send(group: Any, bucket: dict[str, torch.Tensor]) -> None:
    for tensor in bucket.values():
        group.broadcast(tensor, 0).wait()


def _buckets(folder: Path) -> Iterator[dict[str, torch.Tensor]]:
    bucket: dict[str, torch.Tensor] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                bucket[name] = file.get_tensor(name)
                if sum(each.nbytes for each in bucket.values()) >= _BUCKET_BYTES:
                    yield bucket
                    bucket = {}
    yield bucket
