"""SmolVLM and Idefics3, with one square tile for each image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from surfrl.models.families.base import Family, attends_plainly, image_settings
from surfrl.models.tokens import Picture, Tokens


class SmolVLM(Family):
    auto_class = "AutoModelForImageTextToText"
    language_model = "model.text_model"
    placeholder = "<image>"
    connector = "model.connector.modality_projection.proj"
    resample = Image.Resampling.LANCZOS
    engines = ("embedded", "vllm")  # SGLang has no model class for it

    def __init__(self, folder: Path, config: Any, tokenizer: Any, side: int) -> None:
        super().__init__(folder, config, tokenizer, side)
        self._image_settings = image_settings(folder)

    @property
    def packed(self) -> bool:
        return attends_plainly(self.config)

    def geometry(self, width: int, height: int) -> tuple[int, int, int, int]:
        unit = self.config.vision_config.patch_size * self.config.scale_factor
        cells = max(1, min(self.side, self.config.vision_config.image_size) // unit)
        return cells * unit, cells * unit, cells, cells

    def image_text(self, picture: Picture) -> str:
        around = "<fake_token_around_image>"
        return f"{around}<global-img>{super().image_text(picture)}{around}"

    def processor_settings(self, width: int, height: int) -> dict[str, Any]:
        images = self.engine_image_settings()
        length = images.pop("image_seq_len")
        return {"image_seq_len": length, "image_processor": self._image_settings | images}

    def engine_image_settings(self) -> dict[str, Any]:
        side, _, rows, columns = self.geometry(1, 1)
        return {
            "do_resize": False,
            "do_image_splitting": False,
            "max_image_size": {"longest_edge": side},
            "image_seq_len": rows * columns,
        }

    def model_inputs(self, tokens: Tokens, start: int) -> dict[str, Tensor]:
        pictures = tokens[start:].shown()
        return {"pixel_values": self._pixels(pictures)[None]} if pictures else {}

    def features(
        self, model: Any, pictures: Sequence[Picture], device: torch.device
    ) -> list[Tensor]:
        return list(model.model.connector(self._patches(model, pictures, device)).unsqueeze(2))

    def connector_inputs(
        self, model: Any, pictures: Sequence[Picture], device: torch.device
    ) -> list[Tensor]:
        patches, scale = self._patches(model, pictures, device), self.config.scale_factor
        return list(model.model.connector.pixel_shuffle(patches, scale).unsqueeze(2))

    def _patches(self, model: Any, pictures: Sequence[Picture], device: torch.device) -> Any:
        tower = model.model.vision_model
        return tower(pixel_values=self._pixels(pictures).to(device, tower.dtype)).last_hidden_state

    def _pixels(self, pictures: Sequence[Picture]) -> Tensor:
        """[pictures, 3, height, width]. transformers' processor is for tiling and padding, and
        with both turned off this normalisation is all that is left of it."""
        mean = torch.tensor(self._image_settings["image_mean"])
        deviation = torch.tensor(self._image_settings["image_std"])
        images = [torch.from_numpy(np.array(each.image())).float() / 255 for each in pictures]
        return torch.stack([((image - mean) / deviation).permute(2, 0, 1) for image in images])
