"""The model, as both inference and the learner see it."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from surfrl.config.section import Identity, IdentityCode, Section

TINY_MODELS = (
    *("tiny-smolvlm", "tiny-qwen3-vl", "tiny-qwen2.5-vl"),
    *("tiny-qwen3.5", "tiny-gemma3", "tiny-text"),
)
RANDOM_MODEL = "random"  # in place of a name, in evaluation: the baseline that acts at random


class ModelConfig(Section):
    """The policy."""

    name: Identity[str] = Field(default="HuggingFaceTB/SmolVLM-256M-Instruct", min_length=1)
    """A Hub id or a folder, of a chat model that transformers loads or of a PEFT adapter.
    `tiny-smolvlm` and the others in docs/models.md are small random models made on the spot."""
    family: IdentityCode[str | None] = Field(default=None, min_length=1)
    """How the model is prompted and run: a name from docs/models.md, or your own class as
    `module:attribute` or `file.py:attribute`. By default it follows from config.json."""
    init: Identity[Path | None] = None
    """A run folder whose newest weights a new run starts from. That run must have the same model
    and adapter settings."""
    dtype: Identity[Literal["auto", "float32", "bfloat16"]] = "auto"
    """The precision of the forward pass. `auto` is bfloat16 where the hardware has it."""
    image_side: Identity[int] = Field(default=1280, ge=16, le=8192)
    """Screenshots are scaled so that their longer side is about this many pixels. SmolVLM takes
    at most 512."""
    max_prompt_tokens: Identity[int] = Field(default=16384, ge=16)
    """The longest prompt. Older steps of the history are dropped whole to fit."""
    lora_rank: Identity[int] = Field(default=16, ge=0, le=1024)
    """The rank of the LoRA adapters; 0 trains the weights themselves."""
    lora_alpha: Identity[float] = Field(default=32, gt=0)
    """The adapters are scaled by this, divided by their rank."""
    lora_targets: Identity[tuple[str, ...]] = Field(
        default=("q_proj", "k_proj", "v_proj", "o_proj"), min_length=1
    )
    """The layers of the language model that get adapters."""
    connector_rank: Identity[int] = Field(default=0, ge=0, le=1024)
    """The rank of an adapter on the layer between vision tower and language model; 0 for none. Only
    cloning trains it. With about 64 for each visual task, SmolVLM learns from pixels far sooner."""
    train_vision: Identity[bool] = False
    """Whether the vision tower trains too. It needs `lora_rank=0`."""

    @model_validator(mode="after")
    def _one_way_of_training(self) -> Self:
        if self.train_vision and self.lora_rank:
            raise ValueError("model.train_vision needs model.lora_rank=0")
        if self.connector_rank and not self.lora_rank:
            raise ValueError("model.lora_rank=0 needs model.connector_rank=0")
        return self
