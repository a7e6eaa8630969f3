"""All that differs between model families. A new family is one more class here."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from surfrl.models.tokens import Ints, Picture


class Family(ABC):
    language_model: str  # its name inside the transformers model
    placeholder: str  # the token that stands for an image in the chat template
    resample: Image.Resampling

    def __init__(self, folder: Path, config: Any, side: int) -> None:
        self.config, self.side = config, side
        self.preprocessing = _preprocessing(folder)

    @abstractmethod
    def geometry(self, width: int, height: int) -> tuple[int, int, int, int]:
        """The width and height that an image is scaled to, and its rows and columns of tokens."""

    @abstractmethod
    def image_text(self) -> str:
        """What the placeholder becomes in the prompt, with the placeholder once in it."""

    def framed_image(self) -> str:
        """That text with whatever the chat template puts around it."""
        return self.image_text()

    @abstractmethod
    def image_positions(self, picture: Picture) -> Ints:
        """[3, tokens]: positions counted from the picture's first token."""

    @abstractmethod
    def features(
        self, model: Any, pictures: Sequence[Picture], device: torch.device
    ) -> list[Tensor]:
        """For each picture [tokens, levels, hidden]. Level 0 takes the place of the embeddings."""

    @abstractmethod
    def decoder_inputs(self, positions: Tensor, visual: Tensor, deeper: Tensor) -> dict[str, Any]:
        """The language model's arguments for positions [3, T], the image tokens' mask [T], and
        their features beyond level 0."""

    @abstractmethod
    def processor_settings(self) -> dict[str, Any]:
        """A processor_config.json with which transformers prepares images as training did."""

    def stored_name(self, parameter: str) -> str:
        """A parameter's name in the family's published checkpoints."""
        return parameter

    def _pixels(self, picture: Picture) -> Tensor:
        """[3, height, width], normalised."""
        pixels = torch.from_numpy(np.array(picture.image())).float() / 255
        mean, deviation = (torch.tensor(self.preprocessing[k]) for k in ("image_mean", "image_std"))
        return ((pixels - mean) / deviation).permute(2, 0, 1)


class SmolVLM(Family):
    """One square tile for each image."""

    language_model = "model.text_model"
    placeholder = "<image>"
    resample = Image.Resampling.LANCZOS

    def geometry(self, width: int, height: int) -> tuple[int, int, int, int]:
        unit = self.config.vision_config.patch_size * self.config.scale_factor
        cells = max(1, min(self.side, self.config.vision_config.image_size) // unit)
        return cells * unit, cells * unit, cells, cells

    def image_text(self) -> str:
        return "<fake_token_around_image><global-img><image><fake_token_around_image>"

    def image_positions(self, picture: Picture) -> Ints:
        return np.tile(np.arange(picture.rows * picture.columns), (3, 1))

    def features(
        self, model: Any, pictures: Sequence[Picture], device: torch.device
    ) -> list[Tensor]:
        tower = model.model.vision_model
        pixels = torch.stack([self._pixels(picture) for picture in pictures])
        states = tower(pixel_values=pixels.to(device, tower.dtype)).last_hidden_state
        return list(model.model.connector(states).unsqueeze(2))

    def decoder_inputs(self, positions: Tensor, visual: Tensor, deeper: Tensor) -> dict[str, Any]:
        return {"position_ids": positions[:1]}

    def processor_settings(self) -> dict[str, Any]:
        side, _, rows, columns = self.geometry(1, 1)
        images = {
            "do_resize": False,
            "do_image_splitting": False,
            "max_image_size": {"longest_edge": side},
        }
        return {"image_seq_len": rows * columns, "image_processor": self.preprocessing | images}


class Qwen3VL(Family):
    """Images keep their shape, and their tokens have positions in two dimensions."""

    language_model = "model.language_model"
    placeholder = "<|image_pad|>"
    resample = Image.Resampling.BICUBIC

    def geometry(self, width: int, height: int) -> tuple[int, int, int, int]:
        vision = self.config.vision_config
        unit = vision.patch_size * vision.spatial_merge_size
        size = self.preprocessing.get("size") or {}
        # Below the processor's least area, an external engine would scale the image again.
        least = self.preprocessing.get("min_pixels") or size.get("shortest_edge", 0)
        scale = min(1, self.side / max(width, height))
        while True:
            rows, columns = (max(1, round(length * scale / unit)) for length in (height, width))
            if rows * columns * unit**2 >= least:
                return columns * unit, rows * unit, rows, columns
            scale *= 1.05

    def image_text(self) -> str:
        return self.placeholder

    def framed_image(self) -> str:
        return f"<|vision_start|>{self.placeholder}<|vision_end|>"

    def image_positions(self, picture: Picture) -> Ints:
        return np.indices((1, picture.rows, picture.columns), np.int64).reshape(3, -1)

    def features(
        self, model: Any, pictures: Sequence[Picture], device: torch.device
    ) -> list[Tensor]:
        tower, merge = model.model.visual, self.config.vision_config.spatial_merge_size
        patches = torch.cat([self._patches(picture) for picture in pictures])
        grids = [[1, picture.rows * merge, picture.columns * merge] for picture in pictures]
        output = tower(patches.to(device, tower.dtype), grid_thw=torch.tensor(grids, device=device))
        levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]
        return list(torch.stack(levels, 1).split([each.rows * each.columns for each in pictures]))

    def decoder_inputs(self, positions: Tensor, visual: Tensor, deeper: Tensor) -> dict[str, Any]:
        inputs: dict[str, Any] = {"position_ids": positions[:, None]}
        if deeper.shape[1]:
            inputs |= {
                "visual_pos_masks": visual[None],
                "deepstack_visual_embeds": deeper.unbind(1),
            }
        return inputs

    def processor_settings(self) -> dict[str, Any]:
        return {"image_processor": self.preprocessing}

    def _patches(self, picture: Picture) -> Tensor:
        """[patches, values], those that merge into one token lying together."""
        vision = self.config.vision_config
        size, merge = vision.patch_size, vision.spatial_merge_size
        cells = self._pixels(picture).reshape(
            3, 1, picture.rows, merge, size, picture.columns, merge, size
        )
        frames = cells.expand(3, vision.temporal_patch_size, *cells.shape[2:])
        return frames.permute(2, 5, 3, 6, 0, 1, 4, 7).flatten(4).flatten(0, 3)


class Qwen25VL(Qwen3VL):
    def stored_name(self, parameter: str) -> str:
        return re.sub(r"^model\.(?=visual)|language_model\.", "", parameter)


FAMILIES: dict[str, type[Family]] = {
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "qwen3_vl": Qwen3VL,
    "qwen2_5_vl": Qwen25VL,
}


def _preprocessing(folder: Path) -> dict[str, Any]:
    """The image settings, which transformers keeps in either of two files."""
    combined = folder / "processor_config.json"
    nested = json.loads(combined.read_text()).get("image_processor") if combined.exists() else None
    return dict(nested or json.loads((folder / "preprocessor_config.json").read_text()))
