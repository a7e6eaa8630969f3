"""Runs the checkpoints service."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from surfrl.checkpoints.server import Checkpoints
from surfrl.config.schema import Config
from surfrl.rpc.process import run_service
from surfrl.rpc.server import Service
from surfrl.v1.checkpoints_pb2_grpc import add_CheckpointsServiceServicer_to_server


@contextlib.asynccontextmanager
async def open_service(config: Config) -> AsyncIterator[Service]:
    root = Path(config.checkpoints.url or Path(config.run.dir) / "store")
    yield Service(
        "surfrl.v1.CheckpointsService",
        Checkpoints(root),
        add_CheckpointsServiceServicer_to_server,
        max_request_bytes=33 * 2**20,
    )


if __name__ == "__main__":
    run_service("checkpoints", open_service)
