"""The learner's work. Every rank runs the same calls with the same requests."""

import contextlib
import json
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog
import torch

from surfrl.config.loading import parse_config
from surfrl.config.schema import Config
from surfrl.errors import InputError, NotReadyError, RunError, SurfrlError
from surfrl.learner.aiming import aim
from surfrl.learner.batches import Item, images_of, make_item, minibatches
from surfrl.learner.forward import Forward
from surfrl.learner.ranks import Ranks
from surfrl.learner.saves import Saves
from surfrl.learner.sending import send_weights
from surfrl.learner.shards import Shards
from surfrl.learner.updates import Minibatch, Updater
from surfrl.learner.versions import Versions
from surfrl.models import broadcasts, hardware, weights
from surfrl.models.fingerprints import require_same_model
from surfrl.models.pictures import Pictures
from surfrl.models.processor import Processor
from surfrl.models.tokens import Picture
from surfrl.v1 import learner_pb2 as pb

log = structlog.get_logger()


@dataclass
class _Run:
    id: str
    config: Config
    cloning_steps: int
    updater: Updater
    versions: Versions
    saves: Saves
    version: int
    result: pb.TrainStepResponse | None = None  # of the step that made `version`


class Trainer:
    def __init__(self, config: Config, ranks: Ranks, shards: Shards, scratch: Path) -> None:
        self._config, self._ranks, self._shards, self._scratch = config, ranks, shards, scratch
        self._processor = Processor(config.model)
        if config.agent.grammar:
            self._processor.grammars.prepare()
        self._pictures = Pictures(shards.store, self._processor)
        self._forward = Forward(config.learner, self._processor, ranks)
        self._run: _Run | None = None
        self._saves: Saves | None = None  # outlives a step that fails
        self._meeting: Any = None  # of broadcasts, on the first rank
        self._ahead: Future[dict[str, Picture]] | None = None  # screenshots for the next step

    def open(self, request: pb.OpenRunRequest) -> pb.OpenRunResponse:
        if not request.run or request.cloning_steps < 0:
            raise InputError("Name the run, and give it 0 or more cloning_steps.")
        config = parse_config(request.config_json)
        require_same_model("learner", self._config.model, config.model)
        config = config.model_copy(update={"learner": self._config.learner})
        self._close_run()
        forward, ranks, cloning_steps = self._forward, self._ranks, request.cloning_steps
        if ranks.device.type == "cpu":
            forward.policy.batch_images = not config.run.deterministic
        ranks.together(self._processor.require_unchanged)
        ranks.together(lambda: weights.load_base(forward.policy, config.run.seed))
        versions = Versions(request.run, forward, self._shards, self._scratch)
        if request.HasField("init"):
            versions.start_from(request.init)
        updater = ranks.together(lambda: Updater(config, forward, ranks, cloning_steps))
        saves = self._saves = Saves(request.run, updater.optimiser, self._shards, self._scratch)
        version = saves.restore(request.committed)
        if not request.committed:
            versions.publish(0, pb.TrainStepResponse(), config.learner.probe_tokens)
        self._run = _Run(request.run, config, cloning_steps, updater, versions, saves, version)
        log.info("run opened", run=request.run, version=version)
        opened = pb.OpenRunResponse(version=version, model_fingerprint=self._processor.fingerprint)
        if config.inference.receive != "store" and ranks.rank == 0:
            self._meeting = self._meeting or broadcasts.open_meeting(self._config.rpc.host)
            opened.broadcast_port = self._meeting.port
        return opened

    def send(self, request: pb.SendVersionRequest) -> pb.SendVersionResponse:
        broadcasts.check_broadcast(request.broadcast)
        run, version = self._run, request.version
        if not (run and run.id == request.run and (folder := run.versions.folder_of(version))):
            raise NotReadyError(f"Version {version} is not the last that this learner published.")
        send_weights(folder, request.broadcast, self._ranks, broadcasts.own_host(self._config.rpc))
        return pb.SendVersionResponse()

    def train(self, request: pb.TrainStepRequest) -> pb.TrainStepResponse:
        run, step = self._run, request.step
        if run and run.id == request.run and run.result is not None and step == run.version:
            return run.result
        if not run or run.id != request.run or step != run.version + 1:
            raise NotReadyError(f"The run is not open at version {step - 1}. Call OpenRun.")
        began, settings = time.monotonic(), run.config.learner
        hardware.pin_threads(settings.threads, settings.ranks, alone=step <= run.cloning_steps)
        pictures, damaged = self._fetch_pictures(request)
        batch, fresh = self._ranks.together(lambda: self._prepare(request, run, pictures))
        self._run = None  # if anything fails from here on, the weights are no version
        if request.aims:
            tasks = [[pictures[n] for n in own.images if n in pictures] for own in request.aims]
            aim(self._forward, self._ranks, tasks)
        self._forward.trained_tokens, self._forward.flops = 0, 0.0
        result = run.updater.step(step, batch, fresh)
        check_gap(result, run.config.algorithm.max_logprob_gap, self._forward.dtype)
        result.damaged_images.extend(damaged)
        result.skipped_examples = len(request.examples) - sum(len(mini.items) for mini in batch)
        self._add_speed(result, time.monotonic() - began)
        run.result = run.versions.publish(step, result, settings.probe_tokens)
        last = step == run.cloning_steps + run.config.run.steps
        if last or step % settings.save_every == 0:
            run.saves.begin(step)
        if last:  # the service may be stopped next
            run.saves.finish()
        run.version, self._run = step, run
        log.info("step taken", run=run.id, step=step, loss=result.loss)
        return run.result

    def _close_run(self) -> None:
        if self._saves:
            with contextlib.suppress(SurfrlError):  # logged, and the save before it stands
                self._saves.finish()
        if self._ahead:
            self._ahead.cancel()
        self._run = self._saves = self._ahead = None
        self._forward.release()
        self._forward.zero_grad()
        for stale in self._scratch.iterdir():
            shutil.rmtree(stale)

    def _fetch_pictures(self, request: pb.TrainStepRequest) -> tuple[dict[str, Picture], list[str]]:
        """The screenshots that every rank got whole, and the digests of the others."""
        digests = {digest for example in request.examples for digest in images_of(example)}
        digests |= {digest for sample in request.fresh for digest in sample.images}
        digests |= {digest for task in request.aims for digest in task.images}
        pictures, ahead = {}, self._ahead
        with contextlib.suppress(SurfrlError):  # they are asked for again below
            pictures = {k: v for k, v in ahead.result().items() if k in digests} if ahead else {}
        fetch = self._pictures.get_whole(request.run, digests - pictures.keys())
        pictures |= self._ranks.together(lambda: self._shards.wait(fetch))
        self._ahead = self._shards.start(self._pictures.get_whole(request.run, request.next_images))
        lacking = self._ranks.gather(json.dumps(sorted(digests - pictures.keys())).encode())
        damaged = {digest for listed in lacking for digest in json.loads(listed)}
        return {name: pictures[name] for name in digests - damaged}, sorted(damaged)

    def _prepare(
        self, request: pb.TrainStepRequest, run: _Run, pictures: dict[str, Picture]
    ) -> tuple[list[Minibatch], list[Item]]:
        def whole(examples: Sequence[pb.Example]) -> list[pb.Example]:
            return [each for each in examples if pictures.keys() >= set(images_of(each))]

        examples = whole(request.examples)
        sampled = all(example.HasField("sample") for example in examples)
        if not sampled and not run.updater.objective(request.step).clones:
            raise InputError("Only cloning trains on replies that this policy did not sample.")
        if request.aims and not (request.step == 1 and run.config.model.connector_rank):
            raise InputError("Only step 1 of a run with model.connector_rank takes aims.")
        warm = request.step <= run.cloning_steps
        batch = []
        for indices in minibatches(examples, 1 if warm else run.config.algorithm.minibatches):
            items = [make_item(examples[index], self._processor, pictures) for index in indices]
            batch.append(Minibatch(items, sum(len(item.logprobs) for item in items)))
        fresh = whole([pb.Example(sample=sample) for sample in request.fresh])
        return batch, [make_item(example, self._processor, pictures) for example in fresh]

    def _add_speed(self, result: pb.TrainStepResponse, seconds: float) -> None:
        tokens, flops = self._ranks.sum(self._forward.trained_tokens, self._forward.flops)
        result.tokens_per_second = tokens / seconds
        peak = hardware.peak_flops(self._ranks.device, self._forward.dtype)
        if peak and self._forward.shape:
            result.peak_share = flops / seconds / (peak * self._ranks.size)


def check_gap(result: pb.TrainStepResponse, limit: float, dtype: torch.dtype) -> None:
    if not result.compared_tokens:
        return
    # bfloat16 can move one log-probability by 0.3, so the mean of a few tokens is mostly chance.
    chance = result.compared_tokens**-0.5 if dtype == torch.bfloat16 else 0
    if not result.logprob_gap <= limit + chance:
        raise RunError(
            f"Sampler and learner disagree by {result.logprob_gap:.3g} in log-probability on "
            f"tokens of the current version (algorithm.max_logprob_gap is {limit}), so the step "
            "was not published. The engine samples from another distribution than the one being "
            "trained: check its precision, sampling defaults and version with `surfrl doctor`."
        )
