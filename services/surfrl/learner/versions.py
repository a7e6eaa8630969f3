"""Publishing weights for inference, with the scores that an engine has to reproduce."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import structlog
import torch
from google.protobuf import json_format
from torch import Tensor

from surfrl.errors import ConflictError, DamagedError, InputError, RunError
from surfrl.learner.forward import Forward
from surfrl.learner.shards import Layout, Shards, index_text, lay_out
from surfrl.models import weights
from surfrl.models.adapters import adapter_config_text
from surfrl.models.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from surfrl.models.probes import (
    PROBE_NAMES,
    PROBES_FILE,
    SPARE_ENDINGS,
    TOP_TOKENS,
    ProbeName,
    Probes,
    Score,
    probe_prompt,
)
from surfrl.v1.checkpoints_pb2 import KIND_WEIGHTS, VersionId
from surfrl.v1.learner_pb2 import TrainStepResponse

log = structlog.get_logger()

_WHOLE_EVERY = 20  # versions; bounds the differences that a new replica has to apply


class Versions:
    """The versions of one run."""

    def __init__(self, run: str, forward: Forward, shards: Shards, scratch: Path) -> None:
        self._run, self._forward, self._shards, self._scratch = run, forward, shards, scratch
        self._lora = bool(forward.policy.processor.settings.lora_rank)
        self._dtype = torch.float32 if self._lora else forward.dtype
        self._last: tuple[int, Path] | None = None

    def start_from(self, version: VersionId) -> None:
        """Takes the weights of a version that was trained with the same model settings."""
        folder = self._folder()
        try:
            self._shards.read(version, *self._contents(), torch.float32, folder)
        except (DamagedError, InputError) as error:
            raise InputError(
                f"model.init: cannot start from those weights. {error} The run must have had the "
                "same model.name, model.lora_rank, model.lora_targets and model.connector_rank."
            ) from None
        finally:
            shutil.rmtree(folder)
        self._forward.policy.weights_changed()

    def publish(self, number: int, result: TrainStepResponse, probe: int) -> TrainStepResponse:
        """Publishes the weights as version `number`, and gives that version's result.

        After a crash the number may be taken by weights that differ in their last bits, or by
        more. The published ones stand, and the learner takes them over.
        """
        version = VersionId(run=self._run, kind=KIND_WEIGHTS, number=number)
        probes = self._probes(number, probe)
        (tensors, layout), folder = self._contents(), self._folder()
        rounded = self._forward.dtype == torch.bfloat16
        probes.digests = self._shards.write(tensors, layout, self._dtype, folder, digests=rounded)
        self._shards.on_first(lambda: self._describe(folder, probes, layout))
        base = self._last if number % _WHOLE_EVERY and not self._lora else None
        metadata = {"result": json_format.MessageToJson(result, indent=None)}
        try:
            self._shards.publish(version, folder, metadata, base)
        except ConflictError:
            log.warning("taking over the published weights", version=number)
            shutil.rmtree(folder)
            folder = self._folder()
            manifest = self._shards.read(version, tensors, layout, self._dtype, folder)
            self._forward.policy.weights_changed()
            result = json_format.Parse(manifest.metadata["result"], TrainStepResponse(), True)
        if self._last:
            shutil.rmtree(self._last[1])
        self._last = number, folder
        return result

    def folder_of(self, number: int) -> Path | None:
        """This rank's files of the version, if it is the last that was published here."""
        return self._last[1] if self._last and self._last[0] == number else None

    def _contents(self) -> tuple[dict[str, Tensor], Layout]:
        tensors = weights.version_tensors(self._forward.policy)
        layout = {ADAPTER_WEIGHTS: list(tensors)} if self._lora else lay_out(tensors, "model")
        return tensors, layout

    def _probes(self, number: int, length: int) -> Probes:
        probes = score_probes(self._forward, number, length)
        broken = any(math.isnan(score.logprobs[0]) for score in probes.scores.values())
        if self._shards.ranks.sum(float(broken))[0]:
            raise RunError(
                f"Version {number} gives non-finite output, so it was not published. "
                "Lower optimizer.learning_rate."
            )
        return probes

    def _describe(self, folder: Path, probes: Probes, layout: Layout) -> None:
        """Adds the small files that make the folder a model, or an adapter, to an engine."""
        processor = self._forward.policy.processor
        unused = None if probes.digests else {"digests"}
        (folder / PROBES_FILE).write_text(probes.model_dump_json(exclude=unused))
        if self._lora:
            (folder / ADAPTER_CONFIG).write_text(adapter_config_text(processor))
            return
        shutil.copyfile(processor.folder / "config.json", folder / "config.json")
        if len(layout) > 1:
            (folder / "model.safetensors.index.json").write_text(index_text(layout))

    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))


def score_probes(forward: Forward, version: int, length: int) -> Probes:
    # Rounding depends on what else is in a pass. Kept apart from "fresh", which varies, the other
    # two give the same bits for as long as the weights stay the same.
    scores = _score(forward, PROBE_NAMES[:1], version, length)
    scores |= _score(forward, PROBE_NAMES[1:], version, length)
    dtype = str(forward.dtype).removeprefix("torch.")
    return Probes(version=version, length=length, dtype=dtype, scores=scores)


def _score(
    forward: Forward, names: Sequence[ProbeName], version: int, length: int
) -> dict[ProbeName, Score]:
    processor = forward.policy.processor
    endings = ["", *(SPARE_ENDINGS if forward.dtype == torch.bfloat16 else ())]
    prompts = [probe_prompt(processor, n, version, length, end) for n in names for end in endings]
    logprobs = forward.next_token([processor.tokens(prompt) for prompt in prompts])
    forward.release()
    scores = {}
    for name, rows in zip(names, logprobs.unflatten(0, (len(names), -1)), strict=True):
        best = zip(*rows.topk(TOP_TOKENS), strict=True)
        first, *spares = (Score(ids=ids.tolist(), logprobs=top.tolist()) for top, ids in best)
        scores[name] = Score(ids=first.ids, logprobs=first.logprobs, spares=spares)
    return scores
