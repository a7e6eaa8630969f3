"""All that a run changes in the learner: trained weights, AdamW's moments, the starting policy."""

import contextlib
import math
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from surfrl.config.learner import OptimizerConfig
from surfrl.learner.forward import Forward
from surfrl.models import weights

_MOMENTS = ("exp_avg", "exp_avg_sq")


def learning_rate(settings: OptimizerConfig, step: int, steps: int) -> float:
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    if settings.schedule == "constant":
        return settings.learning_rate
    progress = (step - 1 - settings.warmup_steps) / max(1, steps - settings.warmup_steps)
    return settings.learning_rate * (1 + math.cos(math.pi * min(progress, 1))) / 2


class Optimiser:
    """A save reads these tensors while training goes on, so every change waits for `unread`."""

    def __init__(
        self, settings: OptimizerConfig, forward: Forward, keep_start: bool, cloning_steps: int = 0
    ) -> None:
        self._settings, self._forward, self._cloning_steps = settings, forward, cloning_steps
        forward.release()
        tensors = weights.version_tensors(forward.policy)
        self._trained = {name: each for name, each in tensors.items() if each.requires_grad}
        self._adam = torch.optim.AdamW(
            self._trained.values(), weight_decay=settings.weight_decay, fused=True
        )
        for parameter in self._trained.values():  # made now, so that a save can be read into them
            moments = {key: torch.zeros_like(parameter) for key in _MOMENTS}
            step = torch.zeros((), device=parameter.device)
            self._adam.state[parameter] = {"step": step, **moments}
        # A copy of what trains is all that the KL term needs: with LoRA, of the adapters alone.
        kept = self._trained.items() if keep_start else ()
        self._start = {name: parameter.detach().clone() for name, parameter in kept}
        self.unread = threading.Event()
        self.unread.set()

    @property
    def updates(self) -> int:
        return max(int(state["step"]) for state in self._adam.state.values())

    @updates.setter
    def updates(self, count: int) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(count)

    def tensors(self, step: int) -> dict[str, Tensor]:
        """What a save after this step holds."""
        tensors = {}
        for name, parameter in self._trained.items():
            tensors[name] = parameter
            tensors |= {f"{name}.{key}": self._adam.state[parameter][key] for key in _MOMENTS}
        if 0 < self._cloning_steps < step:  # any other start is there again when the run opens
            tensors |= {f"{name}.start": start for name, start in self._start.items()}
        return tensors

    def forget_gradient(self) -> None:
        self._adam.zero_grad()

    def clip(self) -> float:
        """Clips the gradient, and gives its norm before that."""
        trained, limit = list(self._trained.values()), self._settings.max_grad_norm
        return float(torch.nn.utils.clip_grad_norm_(trained, limit, foreach=True))

    def update(self, rate: float) -> None:
        self.unread.wait()
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        # The fused step does not count as a write, and copies of the adapters go by that count.
        torch.autograd.graph.increment_version(self._trained.values())
        self._forward.policy.weights_changed()

    @torch.no_grad()
    def restart(self) -> None:
        """Makes the present weights the starting policy. Moments of another loss's gradients
        would set the size of the next steps, so they go."""
        self.unread.wait()
        for state in self._adam.state.values():
            for tensor in state.values():
                tensor.zero_()
        for name, start in self._start.items():
            start.copy_(self._trained[name])

    @contextlib.contextmanager
    def starting_weights(self) -> Iterator[None]:
        """The model is the starting policy meanwhile."""
        self.unread.wait()
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        self._forward.release()
        for name, start in self._start.items():
            own, other = weights.local_part(self._trained[name])[0], weights.local_part(start)[0]
            kept = own.clone()
            own.copy_(other)
            other.copy_(kept)
        self._forward.policy.weights_changed()
