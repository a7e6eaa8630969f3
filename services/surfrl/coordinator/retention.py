"""Which versions and screenshots a run keeps."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

from surfrl.config.checkpoints import CheckpointsConfig
from surfrl.config.schema import Config
from surfrl.runs.journal import Journal
from surfrl.store.client import Store
from surfrl.v1.checkpoints_pb2 import KIND_STATE, KIND_WEIGHTS, VersionId

_SAVES_KEPT = 2  # the older one stands in if the newer is damaged

Lines = Sequence[Mapping[str, Any]]


def kept_versions(existing: Sequence[int], lines: Lines, settings: CheckpointsConfig) -> set[int]:
    """A version's score is the success rate of the next step, whose episodes it mostly ran."""
    # The one before the newest may still be loading.
    kept = {number for number in existing if number > len(lines) - max(settings.keep_last, 2)}
    scored = [(lines[n]["success_rate"] or 0, n) for n in existing if n < len(lines)]
    kept |= {number for _, number in heapq.nlargest(settings.keep_best, scored)}
    return kept | {n for n in existing if settings.keep_every and n % settings.keep_every == 0}


async def prune(
    store: Store, run: str, config: Config, journal: Journal, lines: Lines, now: float
) -> None:
    """`now` is in the run's wall seconds."""
    weights, saves = [await store.versions(run, kind) for kind in (KIND_WEIGHTS, KIND_STATE)]
    kept = kept_versions(weights, lines, config.checkpoints)
    kept_saves = [number for number in saves if number <= len(lines)][-_SAVES_KEPT:]
    replay_from = kept_saves[0] if len(kept_saves) == _SAVES_KEPT else 0
    # A learner that replays must find the weights that each number already names.
    kept |= {number for number in weights if number > replay_from}
    doomed = [VersionId(run=run, kind=KIND_WEIGHTS, number=n) for n in weights if n not in kept]
    doomed += [VersionId(run=run, kind=KIND_STATE, number=n) for n in saves if n < replay_from]
    blobs: list[str] = []
    if (last := config.checkpoints.keep_screenshots) is not None:
        reach = config.rollout.max_staleness + config.algorithm.replay_steps
        blobs = journal.forget_screenshots(min(len(lines) - last, replay_from - reach), kept)
    # An episode in flight may show an old screenshot again. The store spares those that were put
    # since the oldest such episode can have begun.
    began = lines[max(0, len(lines) - config.rollout.max_staleness - 2)]
    grace = now - began["wall_seconds"] + 1
    await store.prune(run, doomed, blobs, grace)
