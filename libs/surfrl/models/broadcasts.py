"""A torch.distributed group that lasts for one update, so a restart leaves nothing to repair."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from surfrl.config.rpc import RpcConfig
from surfrl.errors import InputError, RunError
from surfrl.models.hardware import pick_device
from surfrl.v1.common_pb2 import Broadcast

dist: Any = torch.distributed  # its stores and groups come from C++, without types

TIMEOUT = timedelta(minutes=2)
_MAX_SIZE = 4096
_PIECE_BYTES = 2**28  # of a file; all that a broadcast holds on a GPU


def own_host(rpc: RpcConfig) -> str:
    """Where other machines reach this one."""
    return socket.gethostname() if rpc.everywhere else rpc.host


def open_meeting(host: str) -> Any:
    """The TCPStore at which a group's members find each other. It has a `port`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)  # torch would take every interface
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, None, True, TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def gloo_group(meeting: Any, rank: int, size: int, host: str) -> Any:
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=host)], TIMEOUT
    return gloo(meeting, rank, size, options)


def check_broadcast(broadcast: Broadcast) -> None:
    if not (broadcast.host and 0 < broadcast.port < 2**16 and 1 < broadcast.size <= _MAX_SIZE):
        raise InputError(f"A broadcast needs a host, a port, and 2 to {_MAX_SIZE} members.")


def piece_sizes(size: int) -> list[int]:
    return [min(_PIECE_BYTES, size - start) for start in range(0, size, _PIECE_BYTES)]


@contextlib.contextmanager
def joined(broadcast: Broadcast, rank: int, host: str) -> Iterator[Callable[[Tensor], Tensor]]:
    """Gives a function that all members call in step, and that returns the tensor of rank 0."""
    try:
        meeting = dist.TCPStore(broadcast.host, broadcast.port, None, False, TIMEOUT)
        meeting = dist.PrefixStore(broadcast.name, meeting)
        if not broadcast.nccl:
            device, group = torch.device("cpu"), gloo_group(meeting, rank, broadcast.size, host)
        elif (device := pick_device()).type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            group = dist.ProcessGroupNCCL(meeting, rank, broadcast.size, options)
        else:
            raise RunError("inference.receive=nccl needs GPUs on both sides. Set it to gloo.")

        def share(tensor: Tensor) -> Tensor:
            tensor = tensor.to(device)
            group.broadcast(tensor, 0).wait()
            return tensor

        try:
            yield share
        finally:
            group.shutdown()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:300]
        raise RunError(f"The broadcast from {broadcast.host} failed: {cause}") from None
