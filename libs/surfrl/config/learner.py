"""The learner: its optimiser and its machines."""

from typing import Literal

from pydantic import Field

from surfrl.config.rpc import Address
from surfrl.config.section import Free, Section


class OptimizerConfig(Section):
    """AdamW and its schedule."""

    learning_rate: Free[float] = Field(default=1e-4, gt=0, le=1)
    """The peak learning rate."""
    schedule: Free[Literal["constant", "cosine"]] = "constant"
    """How it changes over `run.steps`."""
    warmup_steps: Free[int] = Field(default=0, ge=0)
    """Learner steps over which it first rises."""
    weight_decay: Free[float] = Field(default=0.01, ge=0)
    """Decoupled weight decay."""
    max_grad_norm: Free[float] = Field(default=1.0, gt=0)
    """The gradient is clipped to this norm."""


class LearnerConfig(Section):
    """The learner's machines. None of this changes the gradient."""

    ranks: Free[int] = Field(default=1, ge=1, le=64)
    """Processes on each node, one per GPU. Several shard the model with FSDP2."""
    nodes: Free[int] = Field(default=1, ge=1)
    """Machines that the learner spans."""
    rendezvous: Free[Address | None] = None
    """With several nodes: host:port on node 0, where they meet."""
    node: Free[int] = Field(default=0, ge=0)
    """With several nodes: which one this is. Node 0 serves the RPCs."""
    threads: Free[int | None] = Field(default=None, ge=1)
    """CPU threads of each rank. By default the ranks share half of the cores, and all of them
    in a warm start."""
    micro_batch_tokens: Free[int] = Field(default=1024, ge=1)
    """Tokens in one forward pass. A longer sample goes alone, or with those that are nearly
    all a prefix of it."""
    share_prefixes: Free[bool] = True
    """Whether a prefix that samples have in common is computed once."""
    activation_checkpointing: Free[bool] = False
    """Whether to recompute activations in the backward pass, to save memory."""
    compile: Free[Literal["never", "gpu", "always"]] = "never"
    """Where torch compiles the language model's layers. It pays on GPUs, after a slow start."""
    features_mib: Free[int | None] = Field(default=None, ge=0)
    """Each rank's CPU memory for a frozen vision tower's output during a step. Screenshots beyond
    it go through the tower in every pass. By default the ranks share a quarter of the memory."""
    cpu_offload: Free[bool] = False
    """Whether weights and optimiser live in CPU memory."""
    save_every: Free[int] = Field(default=1, ge=1)
    """Steps between saves of the optimiser. After a crash the batches since are trained again."""
    probe_tokens: Free[int] = Field(default=160, ge=4, le=4096)
    """The length of the prompts that prove a version. Keep it above the engine's cache block."""
    step_seconds: Free[float] = Field(default=3600, gt=0)
    """The deadline of one learner step."""
