import contextlib
import gc
from collections.abc import AsyncIterator

import uvloop

from surfrl.config.schema import Config
from surfrl.coordinator.server import CoordinatorServer
from surfrl.rpc.process import run_service
from surfrl.rpc.server import Service
from surfrl.v1.coordinator_pb2_grpc import add_CoordinatorServiceServicer_to_server


@contextlib.asynccontextmanager
async def open_service(config: Config) -> AsyncIterator[Service]:
    server = CoordinatorServer(config)
    await server.resume()
    try:
        yield Service(
            "surfrl.v1.CoordinatorService", server, add_CoordinatorServiceServicer_to_server
        )
    finally:
        await server.close()


if __name__ == "__main__":
    gc.set_threshold(50_000)  # with thousands of episodes, the default takes a tenth of the CPU
    run_service("coordinator", open_service, uvloop.run)
