"""One learner step's optimisation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from surfrl.algorithms.losses import LossInputs, kl_estimate, likelihood_loss, pick_loss
from surfrl.config.learner import OptimizerConfig
from surfrl.config.schema import Config
from surfrl.errors import InputError, RunError
from surfrl.learner.batches import Item
from surfrl.learner.features import features_held
from surfrl.learner.forward import Forward
from surfrl.learner.optimiser import Optimiser, learning_rate
from surfrl.learner.ranks import Ranks
from surfrl.models.distribution import Scores
from surfrl.v1.learner_pb2 import TrainStepResponse

_WITNESSES = 8  # replies that are scored for the gap alone, if no pass would meet any


@dataclass
class Minibatch:
    items: Sequence[Item]
    tokens: int  # sampled in all, forced ones too: the loss's denominator
    plan: list[list[Item]] = field(default_factory=list)  # this rank's micro-batches
    # For each of those, where they are needed:
    before: list[Scores] = field(default_factory=list)  # under the weights before this step
    start: list[Tensor] = field(default_factory=list)  # log-probabilities under the first policy


@dataclass(frozen=True)
class Objective:
    loss: Callable[..., Tensor]
    kl: float = 0
    entropy: float = 0

    @property
    def clones(self) -> bool:
        return self.loss is likelihood_loss


class Updater:
    def __init__(
        self, config: Config, forward: Forward, ranks: Ranks, cloning_steps: int = 0
    ) -> None:
        self._config, self._forward, self._ranks = config, forward, ranks
        self._cloning_steps, algorithm = cloning_steps, config.algorithm
        self._objective = Objective(pick_loss(algorithm), algorithm.kl, algorithm.entropy)
        self.optimiser = Optimiser(config.optimizer, forward, bool(algorithm.kl), cloning_steps)

    def objective(self, step: int) -> Objective:
        return Objective(likelihood_loss) if step <= self._cloning_steps else self._objective

    def step(
        self, step: int, batch: Sequence[Minibatch], fresh: Sequence[Item] = ()
    ) -> TrainStepResponse:
        """`fresh` are replies of the current version, which count towards the gap alone."""
        objective, rate = self.objective(step), self._begin(step)
        epochs = 1 if step <= self._cloning_steps else self._config.algorithm.epochs
        witnesses = Minibatch(fresh or self._witnesses(step - 1, batch, objective), 0)
        items_by_rank = self.plan([*batch, witnesses])
        trained = [mini for mini in batch if mini.plan]
        losses: list[float] = []
        norms: list[float] = []
        with features_held(items_by_rank, self._forward, self._ranks, self._config.learner):
            self._score_first(trained, witnesses, objective)
            for mini in trained * epochs:
                first = not losses
                losses.append(self.accumulate(mini, objective, first))
                norms.append(self._apply(losses[-1], rate))
        result = self._measures(step - 1, trained, witnesses)
        result.loss = sum(losses) / max(1, len(losses))
        result.grad_norm = sum(norms) / max(1, len(norms))
        result.tokens, result.learning_rate = sum(mini.tokens for mini in batch), rate
        return result

    def plan(self, batch: Sequence[Minibatch]) -> list[list[Item]]:
        """Gives each minibatch this rank's micro-batches, and says which items each rank has."""
        items_by_rank: list[list[Item]] = [[] for _ in range(self._ranks.size)]

        def work() -> None:
            for mini in batch:
                plans = self._forward.plan(mini.items)
                for items, plan in zip(items_by_rank, plans, strict=True):
                    items += [item for micro in plan for item in micro]
                own = plans[self._ranks.rank]
                mini.plan = [[item for item in micro if item.choices] for micro in own]

        self._ranks.together(work)
        counts = self._ranks.sum(*(sum(map(len, mini.plan)) for mini in batch))
        for mini, count in zip(batch, counts, strict=True):
            if not count:  # no rank has a choice to learn from
                mini.plan = []
        return items_by_rank

    def accumulate(self, mini: Minibatch, objective: Objective, first: bool = True) -> float:
        """Leaves the minibatch's gradient in the parameters, and gives its loss.

        The step's `first` pass meets the weights from before the step, and records its scores.
        """
        self._forward.release()
        self.optimiser.forget_gradient()
        total = 0.0
        for index, items in enumerate(mini.plan):
            self._forward.sum_across_nodes(index == len(mini.plan) - 1)
            scores = self._forward.scores(items, bool(objective.entropy))
            if first:
                mini.before.append(Scores(scores.logprobs.detach(), scores.entropies.detach()))
            losses = self._losses(mini, index, scores, objective) if items else scores.logprobs
            loss = losses.sum() / mini.tokens
            (loss * self._ranks.size).backward()  # FSDP averages over ranks; the sum is wanted
            total += loss.item()
        if (connector := self._forward.policy.connector) and not objective.clones:
            connector.zero_grad()  # its aim magnifies each step, and those from rewards are noisy
        return self._ranks.sum(total)[0]

    def _begin(self, step: int) -> float:
        """The step's learning rate. After a warm start, the optimiser begins anew."""
        if step <= self._cloning_steps:
            warm = self._config.warm_start
            settings = OptimizerConfig(learning_rate=warm.learning_rate, schedule=warm.schedule)
            return learning_rate(settings, step, self._cloning_steps)
        if self._cloning_steps and step == self._cloning_steps + 1:
            self.optimiser.restart()
        settings, steps = self._config.optimizer, self._config.run.steps
        return learning_rate(settings, step - self._cloning_steps, steps)

    def _witnesses(
        self, version: int, batch: Sequence[Minibatch], objective: Objective
    ) -> list[Item]:
        """Cloning scores only its first minibatch before it updates, so the gap needs others."""
        later = [item for mini in batch[1:] for item in mini.items if item.version == version]
        return later[:_WITNESSES] if objective.clones else []

    @torch.no_grad()
    def _score_first(
        self, trained: Sequence[Minibatch], witnesses: Minibatch, objective: Objective
    ) -> None:
        """The passes that need other weights than the updates will leave. The first minibatch
        meets the proximal ones anyway, and cloning has no use for them."""
        for mini in [witnesses, *([] if objective.clones else trained[1:])]:
            mini.before = [self._forward.scores(items) for items in mini.plan]
        if objective.kl and trained:
            with self.optimiser.starting_weights():
                for mini in trained:
                    mini.start = [self._forward.scores(items).logprobs for items in mini.plan]

    def _losses(self, mini: Minibatch, index: int, scores: Scores, objective: Objective) -> Tensor:
        """[choices], for one micro-batch."""
        items, logprobs = mini.plan[index], scores.logprobs
        inputs = LossInputs(
            logprobs,
            mini.before[index].logprobs if mini.before else logprobs.detach(),
            logprobs.new_tensor([choice.logprob for item in items for choice in item.choices]),
            logprobs.new_tensor([item.advantage for item in items for _ in item.choices]),
        )
        losses = objective.loss(inputs, self._config.algorithm)
        if not (isinstance(losses, Tensor) and losses.shape == logprobs.shape and losses.grad_fn):
            raise InputError(
                "algorithm.loss must return one loss for each token, computed from `logprobs`. "
                "Do not sum or average: the learner does, over the whole batch."
            )
        if objective.kl:
            losses = losses + objective.kl * kl_estimate(logprobs, mini.start[index])
        if objective.entropy:
            losses = losses - objective.entropy * scores.entropies
        return losses

    def _apply(self, loss: float, rate: float) -> float:
        norm = self.optimiser.clip()
        if not (math.isfinite(norm) and math.isfinite(loss)):
            raise RunError(
                f"The loss ({loss}) or the gradient's norm ({norm}) is not finite, so the step "
                "was not published. Lower optimizer.learning_rate, or check algorithm.loss."
            )
        self.optimiser.update(rate)
        return norm

    def _measures(
        self, version: int, trained: Sequence[Minibatch], witnesses: Minibatch
    ) -> TrainStepResponse:
        """Of the weights before the step, at choices alone: forced tokens would dilute them.

        A choice that several episodes of a group made is one measure of the gap, with one rounding.
        """
        gaps: dict[tuple[int, int, float], float] = {}
        entropies, divergences = [], []
        for mini in [*trained, witnesses]:
            for items, before in zip(mini.plan, mini.before, strict=False):
                made = [(item.version, each) for item in items for each in item.choices]
                for (by, choice), own in zip(made, before.logprobs.tolist(), strict=True):
                    if by == version:
                        gaps[choice.after, choice.token, choice.logprob] = abs(own - choice.logprob)
                if mini is not witnesses or not trained:
                    entropies += before.entropies.tolist()
            for before, start in zip(mini.before, mini.start, strict=False):
                divergences += kl_estimate(before.logprobs, start).tolist()
        gap, compared = self._mean(list(gaps.values()))
        return TrainStepResponse(
            logprob_gap=gap,
            compared_tokens=compared,
            entropy=self._mean(entropies)[0],
            kl=self._mean(divergences)[0],
        )

    def _mean(self, values: list[float]) -> tuple[float | None, int]:
        """Over all ranks, with the count."""
        total, count = self._ranks.sum(sum(values), len(values))
        return total / count if count else None, int(count)
