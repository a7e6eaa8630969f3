"""`model.init`: another run's weights as a run's starting point."""

import json
from dataclasses import dataclass
from pathlib import Path

from surfrl.config.model import ModelConfig
from surfrl.errors import InputError
from surfrl.host.files import scratch_folder
from surfrl.runs.folder import read_config, read_summary
from surfrl.store.client import Store
from surfrl.store.digests import digest_of
from surfrl.v1.checkpoints_pb2 import KIND_WEIGHTS, VersionId

_MUST_AGREE = ("lora_rank", "lora_alpha", "lora_targets", "connector_rank")


def copy_in(space: str) -> VersionId:
    return VersionId(run=space, kind=KIND_WEIGHTS, number=0)


@dataclass(frozen=True)
class Origin:
    """The newest version of the run in `model.init`."""

    folder: Path
    version: VersionId
    space: str  # in the new run's store, for a copy that the other run's pruning leaves alone
    model_fingerprint: str  # of the base; empty if that run did not record it

    @classmethod
    def of(cls, model: ModelConfig) -> "Origin":
        """Raises InputError unless those weights fit these settings."""
        assert model.init
        folder = model.init.expanduser()
        try:
            summary, theirs = read_summary(folder), read_config(folder).model
        except InputError as error:
            raise InputError(f"model.init: {error}") from None
        if not summary.steps:
            raise InputError(f"model.init: the run in {folder} has taken no learner step.")
        for key in _MUST_AGREE + (() if summary.model_fingerprint else ("name",)):
            if getattr(model, key) != getattr(theirs, key):
                raise InputError(
                    f"model.init: the run in {folder} has model.{key}={getattr(theirs, key)}. "
                    "Give this run the same."
                )
        # Copies of a run share its id, but not the moments at which their own steps ended.
        last = (folder / "metrics.jsonl").read_text().splitlines()[: summary.steps][-1:]
        name = digest_of(json.dumps([summary.run, summary.steps, last]).encode())[:24]
        version = VersionId(run=summary.run, kind=KIND_WEIGHTS, number=summary.steps)
        return cls(folder, version, f"init-{name}", summary.model_fingerprint)

    async def copy(self, source: Store, target: Store) -> None:
        """Does nothing if the target has its copy."""
        if await target.versions(self.space, KIND_WEIGHTS):
            return
        if self.version.number not in await source.versions(self.version.run, KIND_WEIGHTS):
            raise InputError(
                f"model.init: the store lacks version {self.version.number} of {self.folder}."
            )
        with scratch_folder("init") as scratch:
            manifest = await source.fetch(self.version, scratch)
            files = [await target.upload(self.space, scratch / e.name) for e in manifest.files]
            await target.commit(copy_in(self.space), files, manifest.metadata)
