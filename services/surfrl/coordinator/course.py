"""The course of a training run: evaluate, clone, reinforce with validations, and evaluate."""

import asyncio
from dataclasses import dataclass

from surfrl.config.schema import Config
from surfrl.coordinator.batches import BatchSource
from surfrl.coordinator.clients.learner import Learner
from surfrl.coordinator.clients.replicas import Replicas
from surfrl.coordinator.collecting.warm_start import WarmStart
from surfrl.coordinator.progress import Progress
from surfrl.coordinator.record import Record
from surfrl.coordinator.retention import Retention
from surfrl.coordinator.rollout.episodes import Runner
from surfrl.coordinator.rollout.evaluation import Exam, held_out
from surfrl.coordinator.rollout.live import Rollout
from surfrl.coordinator.training import Training
from surfrl.errors import InputError, SurfrlError, first_cause
from surfrl.runs.inputs import Inputs
from surfrl.runs.summary import Evaluation
from surfrl.store.client import Store
from surfrl.v1.checkpoints_pb2 import KIND_WEIGHTS


@dataclass
class Course:
    config: Config
    inputs: Inputs
    runner: Runner
    learner: Learner
    replicas: Replicas
    store: Store
    record: Record
    progress: Progress

    async def run(self) -> None:
        record, results = self.record, self.record.summary.eval
        await self._check_store()
        if not record.lines:
            await self.learner.publish(0)
        if self.config.eval.before:
            results.before = await self._evaluation("before", 0)
        record.save()
        # A stop may have cut a validation short. The next step is the last that can follow it.
        for version in (len(record.lines) - 1, len(record.lines)):
            if self._validation_due(version) and version in await self._versions():
                await self.replicas.load(version)
                await self._validate(version)
        await self._train()
        results.after = await self._evaluation("after", len(record.lines))

    async def _train(self) -> None:
        config, record, deadline = self.config, self.record, None
        if minutes := config.run.max_minutes:
            deadline = asyncio.get_running_loop().time() + 60 * minutes - record.seconds()
        training = Training(
            self.runner,
            self.learner,
            self._hand_over,
            self._load,
            record,
            self.progress,
            self._after_serving,
            deadline,
        )
        last_step = record.summary.cloning_steps + config.run.steps
        warm_start = WarmStart(self.runner.journal, config.warm_start, config.run.seed)
        if len(record.lines) < last_step:
            await self.replicas.load(len(record.lines))
        if len(record.lines) < warm_start.last_step:
            await training.run(warm_start)
        if warm_start.last_step <= len(record.lines) < last_step:
            await training.run(self._rollout())
        if len(record.lines) < last_step:
            record.warn(
                f"Training ended after step {len(record.lines)} of {last_step}, at "
                f"run.max_minutes={minutes:g}."
            )

    def _sampled(self, version: int) -> bool:
        """Nothing samples from the versions within a warm start, unless to validate them."""
        return version >= self.record.summary.cloning_steps or self._validation_due(version)

    async def _hand_over(self, version: int) -> None:
        if self.config.inference.receive != "store" and self._sampled(version):
            try:
                await self.replicas.receive(version, self.learner)
            except* SurfrlError as errors:
                self.record.warn(f"Some weights came from the store instead. {first_cause(errors)}")

    async def _load(self, version: int) -> None:
        if self._sampled(version):
            await self.replicas.load(version)

    def _rollout(self) -> BatchSource:
        inputs = self.inputs
        return Rollout(
            self.runner,
            self.progress,
            self.config,
            inputs.splits.train,
            inputs.algorithm,
            self.record.summary,
        )

    async def _after_serving(self, version: int) -> None:
        """The replicas keep this version until it returns. Episodes and the learner go on."""
        config, record, runner = self.config, self.record, self.runner
        if self._validation_due(version):
            await self._validate(version)
        retention = Retention(
            self.store,
            runner.run,
            runner.journal,
            config.checkpoints,
            config.rollout.max_staleness,
            self.inputs.algorithm.history,
        )
        needed = [record.summary.best] if record.summary.best else []
        needed.append(self.replicas.version)  # for a replica that restarts
        if record.summary.init:  # the evaluation before training may have to be run again
            needed.append(0)
        await retention.prune(record.lines[:version], record.seconds(), needed)

    def _validation_due(self, version: int) -> bool:
        every = self.config.eval.every
        done = {line["step"] for line in self.record.validations}
        return bool(every) and version > 0 and version % every == 0 and version not in done

    async def _validate(self, version: int) -> None:
        assignments = held_out(self.config, self.inputs.validation, "validation", version)
        test = held_out(self.config, self.inputs.splits.eval, "after", version)
        tested = {each.task.task_name for each in test if not each.task.suite.seeded}
        if any(each.task.task_name in tested for each in assignments):
            self.record.warn(
                "Validation and the final test share instructions, which flatters the best "
                "version in the test. Give eval.validation_tasks tasks or values of their own."
            )
        exam = Exam(self.runner, assignments)
        await exam.run(Progress(beside=self.progress))
        self.record.add_validation(exam.result(version))

    async def _evaluation(self, phase: str, version: int) -> Evaluation | None:
        if not (assignments := held_out(self.config, self.inputs.splits.eval, phase, version)):
            return None
        exam = Exam(self.runner, assignments)
        if exam.outstanding:
            # Version 0 is the model as it is, which can be served after that version is pruned.
            pruned = version == 0 and 0 not in await self._versions()
            await self.replicas.load(None if pruned else version)
            await exam.run(self.progress)
        return exam.result(version)

    async def _check_store(self) -> None:
        """A batch is journalled before it is trained, so the store is never further on."""
        versions, last = await self._versions(), self.runner.journal.last_batch()
        if self.record.lines and not versions:
            raise InputError(
                "The store holds no version of this run. Give the store that it was trained with, "
                "as checkpoints.url or services.checkpoints."
            )
        if versions and versions[-1] > last:
            raise InputError(
                f"The store has version {versions[-1]} of this run, whose journal ends at step "
                f"{last}. Either a copy of the run went on in the same store, or the journal is an "
                "older one. Go on with the newer, or start a new run with model.init."
            )

    async def _versions(self) -> list[int]:
        return await self.store.versions(self.runner.run, KIND_WEIGHTS)
