"""Named tensors to and from a version in the store, whatever the number of ranks.

The files depend on the tensors alone. Each file belongs to one rank, and only one tensor at a time
is whole on the others.
"""

import asyncio
import functools
import json
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from surfrl.errors import DamagedError, InputError
from surfrl.learner.ranks import Ranks
from surfrl.models.weights import local_part, tensor_digest
from surfrl.store.client import Store
from surfrl.v1.checkpoints_pb2 import File, Manifest, VersionId

Result = TypeVar("Result")
Layout = dict[str, list[str]]  # each file's tensors

_FILE_VALUES = 2**28


def lay_out(tensors: Mapping[str, Tensor], stem: str) -> Layout:
    files: list[list[str]] = [[]]
    room = _FILE_VALUES
    for name, tensor in tensors.items():
        if tensor.numel() > room and files[-1]:
            files.append([])
            room = _FILE_VALUES
        files[-1].append(name)
        room -= tensor.numel()
    if len(files) == 1:
        return {f"{stem}.safetensors": files[0]}
    count = len(files)
    return {f"{stem}-{n:05}-of-{count:05}.safetensors": each for n, each in enumerate(files, 1)}


def index_text(layout: Layout) -> str:
    names = {name: file for file, names in layout.items() for name in names}
    return json.dumps({"metadata": {}, "weight_map": names}, indent=1)


class Shards:
    """Blocking: it runs on the training thread, and calls the store on the process's event loop."""

    def __init__(self, store: Store, ranks: Ranks, loop: asyncio.AbstractEventLoop) -> None:
        self.store, self.ranks, self._loop = store, ranks, loop

    def aside(self) -> "Shards":
        """For a second thread."""
        return Shards(self.store, self.ranks.aside(), self._loop)

    def start(self, call: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(call, self._loop)

    def wait(self, call: Coroutine[Any, Any, Result]) -> Result:
        return self.start(call).result()

    def write(
        self,
        tensors: Mapping[str, Tensor],
        layout: Layout,
        dtype: torch.dtype,
        folder: Path,
        digests: bool = False,
    ) -> dict[str, str]:
        """With `digests`, it gives every tensor's."""
        found: dict[str, str] = {}
        for index, (file, names) in enumerate(layout.items()):
            own = {}
            for name in names:
                tensor = tensors[name].detach().to(self.ranks.device, dtype)
                tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
                if self._owner(index) == self.ranks.rank:
                    own[name] = tensor.cpu().contiguous()
            self.ranks.together(functools.partial(save_tensors, own, folder / file))
            if digests:
                found |= {name: tensor_digest(tensor) for name, tensor in own.items()}
        parts = self.ranks.gather(json.dumps(found).encode())
        return dict(sorted(pair for part in parts for pair in json.loads(part).items()))

    def publish(
        self,
        version: VersionId,
        folder: Path,
        metadata: Mapping[str, str],
        base: tuple[int, Path] | None = None,
    ) -> None:
        """Commits what all ranks have in their folders, as differences from `base` if given."""

        def upload(path: Path) -> File:
            known = base and path.suffix == ".safetensors" and (base[1] / path.name).exists()
            earlier = (base[0], base[1] / path.name) if base and known else None
            return self.wait(self.store.upload(version.run, path, earlier))

        own = self.ranks.together(lambda: [upload(path) for path in sorted(folder.iterdir())])
        parts = self.ranks.gather(Manifest(files=own).SerializeToString())
        files = [file for part in parts for file in Manifest.FromString(part).files]
        files.sort(key=lambda file: file.name)
        self.on_first(lambda: self.wait(self.store.commit(version, files, metadata)))

    def read(
        self,
        version: VersionId,
        tensors: Mapping[str, Tensor],
        layout: Layout,
        dtype: torch.dtype,
        folder: Path,
    ) -> Manifest:
        """Sets the tensors to the version's. Values that already round to it keep their digits."""
        owned = {file for n, file in enumerate(layout) if self._owner(n) == self.ranks.rank}
        manifest = self.ranks.together(
            lambda: self.wait(self.store.fetch(version, folder, select=owned.__contains__))
        )
        if missing := set(layout) - {file.name for file in manifest.files}:
            raise DamagedError(f"Version {version.number} has no file {min(missing)}.")
        for index, (file, names) in enumerate(layout.items()):
            stored = load_file(folder / file) if file in owned else {}
            shapes = {name: tensors[name].shape for name in names}
            self.ranks.together(functools.partial(_require_shapes, stored, shapes))
            for name in names:
                whole = stored[name].to(dtype) if stored else torch.empty(shapes[name], dtype=dtype)
                whole = self.ranks.share(whole, self._owner(index))
                local, rows = local_part(tensors[name])
                wanted = (whole[rows] if whole.ndim else whole).to(local.device)
                local.copy_(torch.where(local.to(dtype) == wanted, local, wanted))
        return manifest

    def on_first(self, work: Callable[[], object]) -> None:
        self.ranks.together(lambda: work() if self.ranks.rank == 0 else None)

    def _owner(self, index: int) -> int:
        return index % self.ranks.size


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    if tensors:
        try:
            save_file(tensors, path, {"format": "pt"})
        except Exception as error:  # safetensors wraps a full disk in an error of its own
            raise OSError(str(error)) from None


def _require_shapes(stored: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]) -> None:
    found = {(name, tensor.shape) for name, tensor in stored.items()}
    if stored and (odd := found ^ shapes.items()):
        raise InputError(f"Its tensors are not this model's: they differ at {min(odd)[0]}.")
