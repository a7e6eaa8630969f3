"""What surfrl asks of a model family. The defaults describe a model that reads text alone."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from surfrl.errors import InputError
from surfrl.models.tokens import Ints, Picture, Tokens


class Family:
    """A model runs on one of two paths.

    The plain path calls transformers' own forward for one sequence at a time, and is right for
    any model. The packed path lays many sequences in one row and computes a shared prefix once.
    It needs `packed`, and for images also `features`.
    """

    auto_class = "AutoModelForCausalLM"  # of transformers, which builds the model
    placeholder = ""  # what the chat template writes for an image; empty if it takes none
    connector = ""  # the name of a linear layer that alone makes features of `connector_inputs`
    resample = Image.Resampling.BICUBIC
    engines: tuple[str, ...] = ("embedded", "sglang", "vllm")

    def __init__(self, folder: Path, config: Any, tokenizer: Any, side: int) -> None:
        self.folder, self.config, self.tokenizer, self.side = folder, config, tokenizer, side

    @property
    def packed(self) -> bool:
        return False

    @functools.cached_property
    def language_model(self) -> str:
        """The name of the language model, without its output layer, in the transformers model."""
        with torch.device("meta"):
            model = getattr(transformers, self.auto_class).from_config(self.config)
        decoder = model.get_decoder()
        return str(next(name for name, module in model.named_modules() if module is decoder))

    def stored_name(self, parameter: str) -> str:
        """A parameter's name in the family's published checkpoints, which engines go by."""
        return parameter

    # Images in the prompt

    @property
    def image_id(self) -> int:
        """The id at each place that an image's features fill; -1 if there is none."""
        return int(self.config.image_token_id) if self.placeholder else -1

    def geometry(self, width: int, height: int) -> tuple[int, int, int, int]:
        """The width and height that an image is scaled to, and its rows and columns of tokens."""
        raise InputError("This model reads text only. Set agent.screenshots=false.")

    def framed_image(self) -> str:
        """The placeholder with whatever the chat template puts around it."""
        return self.placeholder

    def image_text(self, picture: Picture) -> str:
        """What the placeholder becomes in the prompt."""
        return self.placeholder * (picture.rows * picture.columns)

    def encode(self, text: str, pictures: Sequence[Picture]) -> list[int]:
        """The ids of a rendered chat that has one placeholder for each picture."""
        if pictures:
            first, *pieces = text.split(self.placeholder)
            pairs = zip(pictures, pieces, strict=True)
            text = first + "".join(self.image_text(picture) + piece for picture, piece in pairs)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def image_positions(self, picture: Picture) -> Ints:
        """[3, tokens]: positions counted from the picture's first token."""
        return np.tile(np.arange(picture.rows * picture.columns), (3, 1))

    def processor_settings(self, width: int, height: int) -> dict[str, Any]:
        """A processor_config.json with which transformers prepares screenshots of this size as
        training did; empty for a model without images."""
        return {}

    def engine_image_settings(self) -> dict[str, Any]:
        """What an engine's image processor must be told, so that it leaves our scaling alone."""
        return {}

    # The plain path

    def model_inputs(self, tokens: Tokens, start: int) -> dict[str, Tensor]:
        """The arguments of the model's forward, besides the ids, for the tokens from `start` on.

        The ones before are in its cache. Only a `start` of 0 has images after it.
        """
        return {}

    # The packed path

    @property
    def levels(self) -> int:
        """How many vectors the vision tower gives for each token."""
        return 1

    def features(
        self, model: Any, pictures: Sequence[Picture], device: torch.device
    ) -> list[Tensor]:
        """For each picture [tokens, levels, hidden]. Level 0 takes the place of the embeddings."""
        raise NotImplementedError("A packed family that takes images must give their features.")

    def connector_inputs(
        self, model: Any, pictures: Sequence[Picture], device: torch.device
    ) -> list[Tensor]:
        """For each picture [tokens, 1, inputs], with as many tokens for every one."""
        raise NotImplementedError("A family that names a connector must give its inputs.")

    def decoder_inputs(self, positions: Tensor, visual: Tensor, deeper: Tensor) -> dict[str, Any]:
        """The language model's arguments for positions [3, T], the image tokens' mask [T], and
        their features beyond level 0."""
        return {"position_ids": positions[:1]}


def attends_plainly(config: Any) -> bool:
    """Whether each token attends to all before it, in a way that the packed path implements."""
    text = config.get_text_config()
    layer_types = getattr(text, "layer_types", None)
    if layer_types:
        everything = set(layer_types) == {"full_attention"}
    else:
        everything = not getattr(text, "sliding_window", None)
    # These two scale positions by the sequence's length, which a row of many does not have.
    rope = (getattr(text, "rope_parameters", None) or {}).get("rope_type")
    capped = getattr(text, "attn_logit_softcapping", None)
    return everything and not capped and rope not in ("dynamic", "longrope")


def image_settings(folder: Path) -> dict[str, Any]:
    """The image processor's settings, which transformers keeps in either of two files."""
    combined, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    try:
        if combined.exists() and (nested := _read(combined).get("image_processor")):
            return dict(nested)
        return _read(own)
    except (OSError, ValueError):
        raise InputError(
            f"model.name: {folder} has no readable {own.name}. Copy it from the model that this "
            "one was made from."
        ) from None


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))
