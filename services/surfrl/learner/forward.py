"""The module that is trained: items in, log-probabilities out. FSDP2 shards it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from surfrl.config.learner import LearnerConfig
from surfrl.errors import InputError
from surfrl.learner.batches import Item, micro_batches
from surfrl.learner.ranks import Ranks
from surfrl.models import attention, hardware, weights
from surfrl.models.distribution import Scores, next_logprobs, score_chosen
from surfrl.models.packing import pack
from surfrl.models.policy import Policy
from surfrl.models.probes import probe_prompt
from surfrl.models.processor import Processor
from surfrl.models.shapes import shape_of
from surfrl.models.tokens import Tokens

Result = TypeVar("Result")


class Forward(nn.Module):
    def __init__(self, settings: LearnerConfig, processor: Processor, ranks: Ranks) -> None:
        super().__init__()
        model, self._settings, self._ranks = processor.settings, settings, ranks
        self.dtype = hardware.pick_dtype(model, ranks.device)
        self._sharded = ranks.size > 1 or settings.cpu_offload  # it is FSDP that offloads
        if ranks.size > 1 and model.train_vision and not processor.family.packed:
            raise InputError(
                f"{model.name} takes the plain path, where model.train_vision needs "
                "learner.ranks=1."
            )
        # Whatever trains is held in float32: small updates would vanish in bfloat16.
        held = self.dtype if model.lora_rank else torch.float32
        self.policy = Policy(processor, ranks.device, held, self.dtype)
        self.shape = shape_of(processor.config.to_dict()) if self.policy.packed else None
        self.trained_tokens, self.flops = 0, 0.0  # on this rank, so far
        on_gpu = ranks.device.type == "cuda"
        compiled = settings.compile == "always" or (settings.compile == "gpu" and on_gpu)
        self.policy.learns = True
        self.policy.needs_modules = compiled or self._sharded or settings.activation_checkpointing
        if compiled:
            self._compile_layers()
        if settings.activation_checkpointing:
            self._recompute_layers()
        offload = settings.cpu_offload and on_gpu
        if self._sharded:
            self._shard(offload)
        weights.allocate(self.policy, torch.device("cpu") if offload else ranks.device)

    def plan(self, items: Sequence[Item]) -> list[list[list[Item]]]:
        """Each rank's micro-batches. On the plain path, each has one item."""
        packed, settings = self.policy.packed, self._settings
        limit = settings.micro_batch_tokens if packed else 1
        return micro_batches(items, limit, packed and settings.share_prefixes, self._ranks.size)

    def scores(self, items: Sequence[Item], train_entropy: bool = False) -> Scores:
        """For each choice of each item, in order."""
        # A rank with no work, or no image, must still reach every parameter that the others do.
        model = self.policy.processor.settings
        blind = self._ranks.size > 1 and (model.train_vision or model.connector_rank > 0)
        blind = blind and not any((item.tokens.slots >= 0).any() for item in items)
        fillers = [self._filler] if blind or not items else []
        everything = [*items, *fillers]
        choices = [choice for item in everything for choice in item.choices]

        def work() -> Scores:
            outputs = self._outputs(
                [item.tokens for item in everything],
                [[choice.after for choice in item.choices] for item in everything],
                sum(self.policy.processor.vocabulary_size for c in choices if c.allowed is None),
            )
            return score_chosen(
                outputs,
                self.policy.head,
                [item.temperature for item in everything for _ in item.choices],
                [choice.allowed for choice in choices],
                [choice.token for choice in choices],
                train_entropy,
            )

        logprobs, entropies = self.run(work)
        count = len(choices) - len(fillers)
        return Scores(logprobs[:count], entropies[:count])

    @torch.no_grad()
    def next_token(self, prompts: Sequence[Tokens]) -> Tensor:
        """[prompts, vocabulary]: log-probabilities at temperature 1."""

        def work() -> Tensor:
            last = self._outputs(prompts, [[len(each) - 1] for each in prompts], 0)
            return next_logprobs(last, self.policy.head, [1.0] * len(last), [None] * len(last))[0]

        return self.run(work)

    def run(self, work: Callable[[], Result]) -> Result:
        """Whatever uses the weights runs through here, on every rank: FSDP holds the vision tower
        and the output layer whole only during this module's forward."""
        result: Result = self(work)
        return result

    def forward(self, work: Callable[[], Result]) -> Result:
        lower = self.dtype == torch.bfloat16
        with torch.autocast(self.policy.device.type, torch.bfloat16, enabled=lower):
            return work()

    def release(self) -> None:
        """Gives up the whole copies that FSDP keeps after a forward without a backward."""
        if self._sharded:
            self.reshard()  # type: ignore[operator]

    def sum_across_nodes(self, now: bool) -> None:
        """Whether the next backward pass sends gradients over the network. Only the last need."""
        if self._sharded and self._ranks.copies > 1:
            self.set_requires_all_reduce(now)  # type: ignore[operator]

    def _outputs(
        self, sequences: Sequence[Tokens], wanted: Sequence[Sequence[int]], logits: int
    ) -> Tensor:
        """The policy's outputs at the wanted places of each sequence, one after another."""
        backward = torch.is_grad_enabled()
        if not self.policy.packed:
            self.trained_tokens += backward * sum(map(len, sequences))
            return torch.cat(list(map(self.policy.logits, sequences, wanted)))
        packed = pack(sequences, self._settings.share_prefixes)
        self.trained_tokens += backward * len(packed.ends)
        if self.shape:
            pairs = int((packed.ends - np.arange(len(packed.ends))).sum())
            lora = bool(self.policy.processor.settings.lora_rank)
            self.flops += self.shape.flops(len(packed.ends), pairs, logits, backward, lora)
        layout = attention.Forest(packed.ends, self.policy.device)
        rows = [int(row[n]) for row, own in zip(packed.places, wanted, strict=True) for n in own]
        return self.policy.states(packed.tokens, layout)[rows]

    @functools.cached_property
    def _filler(self) -> Item:
        processor = self.policy.processor
        tokens = processor.tokens(probe_prompt(processor, "image", 0, 4))
        return Item(tokens.extended([0]), [0.0], lambda: [np.arange(2)])

    def _compile_layers(self) -> None:
        """The forward alone, so that the hooks of FSDP and of recomputation stay outside."""
        attention.keep_out_of_graphs()
        for layer in self.policy.layers:
            layer.forward = torch.compile(layer.forward, dynamic=True)

    def _recompute_layers(self) -> None:
        from torch.distributed._composable.checkpoint_activation import checkpoint

        for layer in self.policy.layers:
            checkpoint(layer, preserve_rng_state=False)

    def _shard(self, offload: bool) -> None:
        from torch.distributed import fsdp

        options: dict[str, Any] = {
            "mesh": self._ranks.mesh(),
            "mp_policy": fsdp.MixedPrecisionPolicy(
                self.dtype, torch.float32, cast_forward_inputs=False
            ),
            "offload_policy": fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy(),
        }
        for module in [*self.policy.layers, self]:
            fsdp.fully_shard(module, **options)
