import contextlib
from collections.abc import AsyncIterator

from surfrl.config.schema import Config
from surfrl.host.files import scratch_folder
from surfrl.inference.engines import make_engine
from surfrl.inference.replica import Replica
from surfrl.inference.server import InferenceServer
from surfrl.models import hardware
from surfrl.models.pictures import Pictures
from surfrl.models.processor import Processor
from surfrl.rpc.process import run_service
from surfrl.rpc.server import Service
from surfrl.store.client import Store
from surfrl.store.relay import Relay
from surfrl.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server


@contextlib.asynccontextmanager
async def open_service(config: Config) -> AsyncIterator[Service]:
    store = Store(config.services.store_address(), config.rpc)
    hardware.pin_threads(config.inference.threads, config.inference.replicas)
    processor = Processor(config.model)
    if config.agent.grammar:
        processor.grammars.prepare()
    engine = make_engine(config, processor)
    with scratch_folder("inference") as scratch:
        relay = Relay(store, config.rpc, scratch)
        try:
            await engine.start()
            replica = Replica(engine, processor, store, scratch, config.inference)
            server = InferenceServer(config, replica, processor, Pictures(store, processor), relay)
            yield Service(
                "surfrl.v1.InferenceService", server, add_InferenceServiceServicer_to_server
            )
        finally:
            await engine.close()
            await relay.close()
            await store.close()


if __name__ == "__main__":
    run_service("inference", open_service)
