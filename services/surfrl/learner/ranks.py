"""The learner's processes, acting as one. With a single rank every operation is a no-op."""

import datetime
import json
import os
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from surfrl import errors

Result = TypeVar("Result")

MEETING_VARIABLE = "SURFRL_RANKS_MEET"  # an init_method, where not torchrun's own
_IDLE = datetime.timedelta(days=30)  # the other ranks wait for the first one's next command


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank = int(os.environ.get("RANK", 0))
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        if self.size > 1:
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                os.environ.get(MEETING_VARIABLE),
                rank=self.rank,
                world_size=self.size,
            )
            self._control = dist.new_group(backend="gloo", timeout=_IDLE)

    def broadcast(self, data: bytes = b"", source: int = 0) -> bytes:
        """The source's bytes, on every rank. Plain tensors carry them, so nothing is unpickled."""
        if self.size == 1:
            return data
        length = torch.tensor([len(data)])
        dist.broadcast(length, source, self._control)
        if not length:
            return b""
        buffer = bytearray(data) if self.rank == source else bytearray(int(length))
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, self._control)
        return bytes(buffer)

    def gather(self, data: bytes) -> list[bytes]:
        return [self.broadcast(data, source) for source in range(self.size)]

    def sum(self, *values: float) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(total, group=self._control)
        return total.tolist()

    def share(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            tensor = tensor.to(self.device)
            dist.broadcast(tensor, source)
        return tensor

    def together(self, work: Callable[[], Result]) -> Result:
        """Runs work that may fail on one rank alone, and then fails on all, so that none hangs."""
        fault = b""
        try:
            result = work()
        except errors.SurfrlError as error:
            fault = json.dumps([type(error).__name__, str(error)]).encode()
        except OSError as error:
            fault = json.dumps(["RunError", f"The learner cannot use its disk: {error}"]).encode()
        for each in self.gather(fault):
            if each:
                name, message = json.loads(each)
                raise getattr(errors, name, errors.RunError)(message)
        return result
