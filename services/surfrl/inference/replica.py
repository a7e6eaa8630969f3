"""One engine, the version that it serves, and updates that lose no request."""

import asyncio
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import structlog
import torch

from surfrl.config.inference import InferenceConfig
from surfrl.errors import BusyError, NotReadyError
from surfrl.host.files import disk_errors
from surfrl.inference.engines.base import Completion, Engine, Sampling
from surfrl.inference.proof import Proof, prove
from surfrl.models import broadcasts
from surfrl.models.probes import read_probes
from surfrl.models.processor import Processor
from surfrl.models.tokens import Prompt
from surfrl.store.client import Store
from surfrl.store.fetch import GetChunk
from surfrl.store.layout import check_file_name
from surfrl.v1.checkpoints_pb2 import KIND_WEIGHTS, File, VersionId
from surfrl.v1.inference_pb2 import ReceiveVersionRequest

log = structlog.get_logger()


class Replica:
    def __init__(
        self,
        engine: Engine,
        processor: Processor,
        store: Store,
        scratch: Path,
        config: InferenceConfig,
    ) -> None:
        self._engine, self._processor, self._store = engine, processor, store
        self._scratch, self._config = scratch, config
        self.run = ""  # empty while nothing proven is loaded
        self.version: int | None = None  # None for the model as it is
        self.requests = 0
        self._folder: Path | None = None
        self._fetched: tuple[VersionId, Path] | None = None
        self._proof: Proof | None = None
        self._open, self._idle, self._loading = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._open.set()
        self._idle.set()
        self._in_engine = 0

    def require(self, run: str, min_version: int) -> None:
        if not self.run or self.run != run or (self.version or 0) < min_version:
            raise NotReadyError(f"Version {min_version} of this run is not loaded here.")

    async def generate(
        self, run: str, min_version: int, prompt: Prompt, sampling: Sampling
    ) -> tuple[Completion, int]:
        """A reply, and the one version that sampled all of it."""
        if self.requests >= self._config.max_requests:
            raise BusyError(f"{self.requests} requests are in flight (inference.max_requests).")
        self.requests += 1
        try:
            while not self._open.is_set():
                await self._open.wait()
            self.require(run, min_version)
            return await self._in_flight(prompt, sampling), self.version or 0
        finally:
            self.requests -= 1

    async def load(self, run: str, version: int | None) -> float:
        """Loads and proves a version, and gives the probes' gap."""
        async with self._loading:
            if version is None:
                await asyncio.to_thread(self._processor.require_unchanged)
            if (self.run, self.version) != (run, version):
                await self._replace(run, version)
            return max(self._proof.gaps.values()) if self._proof else 0.0

    async def prefetch(self, run: str, version: int, through: GetChunk | None = None) -> None:
        async with self._loading:
            await self._fetch(run, version, through)

    async def receive(self, request: ReceiveVersionRequest, host: str) -> None:
        """The fetch keeps each received file that matches its digest, and gets the others."""
        wanted = VersionId(run=request.run, kind=KIND_WEIGHTS, number=request.version)
        files = (await self._store.manifest(wanted)).files
        with tempfile.TemporaryDirectory(prefix="received-", dir=self._scratch) as folder:
            await asyncio.to_thread(_receive_weights, request, host, files, Path(folder))
            async with self._loading:
                await self._fetch(request.run, request.version, have=Path(folder))
        log.info("version received", run=request.run, version=request.version)

    async def _fetch(
        self, run: str, version: int, through: GetChunk | None = None, have: Path | None = None
    ) -> Path:
        """The download overlaps with sampling; only the load itself holds requests back."""
        wanted = VersionId(run=run, kind=KIND_WEIGHTS, number=version)
        if self._fetched is None or self._fetched[0] != wanted:
            self._fetched = None
            for unused in set(self._scratch.glob("v*-*")) - {self._folder}:
                shutil.rmtree(unused, ignore_errors=True)
            folder = Path(tempfile.mkdtemp(prefix=f"v{version}-", dir=self._scratch))
            await self._store.fetch(wanted, folder, have=have or self._folder, through=through)
            self._fetched = wanted, folder
        return self._fetched[1]

    async def _in_flight(self, prompt: Prompt, sampling: Sampling) -> Completion:
        self._in_engine += 1
        self._idle.clear()
        try:
            return await self._engine.generate(prompt, sampling)
        except NotReadyError:
            self.run = ""
            raise
        finally:
            self._in_engine -= 1
            if not self._in_engine:
                self._idle.set()

    async def _replace(self, run: str, version: int | None) -> None:
        folder = probes = None
        try:
            if version is not None:
                folder, self._fetched = await self._fetch(run, version), None
                probes = read_probes(folder)
            self._open.clear()
            await self._idle.wait()
            previous = self._proof if self.run == run else None
            self.run, self._proof = "", None
            await self._engine.load(folder)
            self._folder, folder = folder, self._folder
            if probes:
                tolerance = self._config.probe_tolerance
                self._proof = await prove(
                    self._engine, self._processor, probes, previous, tolerance
                )
            self.run, self.version = run, version
            log.info("version loaded", run=run, version=version)
        finally:
            self._open.set()
            if folder:
                shutil.rmtree(folder, ignore_errors=True)


def _receive_weights(
    request: ReceiveVersionRequest, host: str, files: Sequence[File], folder: Path
) -> None:
    sizes = {check_file_name(f.name): f.size for f in files if f.name.endswith(".safetensors")}
    with disk_errors(folder), broadcasts.joined(request.broadcast, request.rank, host) as share:
        for name in sorted(sizes):
            with (folder / name).open("wb") as file:
                for size in broadcasts.piece_sizes(sizes[name]):
                    file.write(share(torch.empty(size, dtype=torch.uint8)).cpu().numpy().data)
