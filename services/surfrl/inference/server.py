"""InferenceService."""

import asyncio
from typing import Any

from surfrl.config.inference import MAX_TOP_K
from surfrl.config.loading import parse_config
from surfrl.config.schema import Config
from surfrl.errors import InputError
from surfrl.inference.engines.base import Sampling
from surfrl.inference.replica import Replica
from surfrl.models.broadcasts import check_broadcast, own_host
from surfrl.models.fingerprints import require_same_model
from surfrl.models.pictures import Pictures
from surfrl.models.processor import Processor
from surfrl.store.relay import Relay, check_route
from surfrl.v1 import inference_pb2 as pb
from surfrl.v1.checkpoints_pb2 import GetChunkRequest
from surfrl.v1.common_pb2 import Sample
from surfrl.v1.inference_pb2_grpc import InferenceServiceServicer

MAX_REPLY_TOKENS = 32768
MAX_TURNS = 1024
MAX_IMAGES = 256


class InferenceServer(InferenceServiceServicer):
    def __init__(
        self,
        config: Config,
        replica: Replica,
        processor: Processor,
        pictures: Pictures,
        relay: Relay,
    ) -> None:
        self._config, self._replica, self._relay = config, replica, relay
        self._processor, self._pictures = processor, pictures

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        parts = [part for message in request.messages for part in message.parts]
        images = [part.image for part in parts if part.HasField("image")]
        _check(request, images)
        pictures = await self._pictures.get(request.run, images)
        prompt = self._processor.prompt(request.messages, pictures)
        sampling = Sampling(
            request.temperature,
            request.max_tokens,
            request.grammar,
            request.seed,
            request.top_k,
            request.top_p or 1.0,
        )
        completion, version = await self._replica.generate(
            request.run, request.min_version, prompt, sampling
        )
        sample = Sample(
            prompt_ids=prompt.ids,
            images=[picture.digest for picture in prompt.pictures],
            token_ids=completion.ids,
            logprobs=completion.logprobs,
            version=version,
            temperature=request.temperature,
            grammar=request.grammar,
            kept_counts=[len(kept) for kept in completion.kept],
            kept_ids=[token for kept in completion.kept for token in kept],
        )
        return pb.GenerateResponse(
            sample=sample,
            text=self._processor.text(completion.ids),
            truncated=completion.truncated,
            tokens=self._processor.token_texts(completion.ids),
            dropped_turns=prompt.dropped_turns,
        )

    async def LoadVersion(
        self, request: pb.LoadVersionRequest, context: Any
    ) -> pb.LoadVersionResponse:
        if not request.run:
            raise InputError("Name the run.")
        if request.model_json:
            asked = parse_config(f'{{"model": {request.model_json}}}').model
            require_same_model("inference", self._config.model, asked)
        version = request.version if request.HasField("version") else None
        if request.fetch_only:
            if version is not None:
                await asyncio.shield(self._prefetch(request))
            return pb.LoadVersionResponse(model_fingerprint=self._processor.fingerprint)
        # A caller that hangs up must not leave the engine half loaded.
        gap = await asyncio.shield(self._replica.load(request.run, version))
        return pb.LoadVersionResponse(probe_gap=gap, model_fingerprint=self._processor.fingerprint)

    async def ReceiveVersion(
        self, request: pb.ReceiveVersionRequest, context: Any
    ) -> pb.ReceiveVersionResponse:
        check_broadcast(request.broadcast)
        if not 0 < request.rank < request.broadcast.size:
            raise InputError("A replica's rank is from 1, and below the broadcast's size.")
        await asyncio.shield(self._replica.receive(request, own_host(self._config.rpc)))
        return pb.ReceiveVersionResponse()

    async def RelayChunk(
        self, request: pb.RelayChunkRequest, context: Any
    ) -> pb.RelayChunkResponse:
        check_route(request.relays)
        data = await self._relay.chunk(request.version, request.id, request.relays)
        return pb.RelayChunkResponse(data=data)

    async def GetReplica(
        self, request: pb.GetReplicaRequest, context: Any
    ) -> pb.GetReplicaResponse:
        return pb.GetReplicaResponse(
            engine=self._config.inference.engine,
            model=self._config.model.name,
            run=self._replica.run,
            version=self._replica.version or 0,
            requests=self._replica.requests,
            model_fingerprint=self._processor.fingerprint,
        )

    async def _prefetch(self, request: pb.LoadVersionRequest) -> None:
        async def through(wanted: GetChunkRequest) -> bytes:
            return await self._relay.chunk(request.version, wanted.id, request.relays[1:])

        check_route(request.relays)
        await self._replica.prefetch(
            request.run, request.version, through if request.relays else None
        )


def _check(request: pb.GenerateRequest, images: list[str]) -> None:
    if not 0 < len(request.messages) <= MAX_TURNS or len(images) > MAX_IMAGES:
        raise InputError(f"A chat has 1 to {MAX_TURNS} turns and at most {MAX_IMAGES} images.")
    for message in request.messages:
        if message.role not in ("system", "user", "assistant") or not message.parts:
            raise InputError("Each turn needs parts, and the role system, user or assistant.")
    if not (request.temperature == 0 or 0.001 <= request.temperature <= 100):
        raise InputError("temperature must be 0, or from 0.001 to 100.")
    if not (0 <= request.top_k <= MAX_TOP_K and 0 <= request.top_p <= 1):
        raise InputError(f"top_k must be from 0 to {MAX_TOP_K}, and top_p from 0 to 1.")
    if 0 < request.top_p < 1 and not request.top_k:
        raise InputError("top_p needs top_k, which bounds the tokens that a sample must list.")
    if not 0 < request.max_tokens <= MAX_REPLY_TOKENS:
        raise InputError(f"max_tokens must be from 1 to {MAX_REPLY_TOKENS}.")
