"""A transformers model, run on packed tokens with its image features cached."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from surfrl.errors import InputError
from surfrl.models import attention
from surfrl.models.processor import Processor
from surfrl.models.tokens import Picture, Tokens

_FEATURE_CACHE_BYTES = 2**30
_IMAGE_TOKENS_AT_ONCE = 4096


class Policy(nn.Module):
    """Built without memory; `weights.load_base` fills it, after any sharding."""

    def __init__(
        self,
        processor: Processor,
        device: torch.device,
        dtype: torch.dtype,
        compute_dtype: torch.dtype | None = None,  # if the weights are cast for the forward pass
    ) -> None:
        super().__init__()
        self.processor, self.device = processor, device
        flash = attention.has_flash_attention(device, compute_dtype or dtype)
        vision = "flash_attention_2" if flash else "sdpa"
        config = transformers.AutoConfig.from_pretrained(processor.folder)
        with init_empty_weights(include_buffers=False):
            self.model: Any = transformers.AutoModelForImageTextToText.from_config(
                config, attn_implementation={"": "sdpa", "vision_config": vision}, dtype=dtype
            )
        self.model.tie_weights()
        self.model.eval()
        self.decoder.config._attn_implementation = attention.NAME
        self._choose_trained()
        self._features: OrderedDict[str, Tensor] = OrderedDict()
        self._feature_bytes = 0

    @property
    def decoder(self) -> Any:
        return self.model.get_submodule(self.processor.family.language_model)

    @property
    def head(self) -> Tensor:
        weight: Tensor = self.model.lm_head.weight
        return weight

    def states(self, tokens: Tokens, layout: attention.Layout) -> Tensor:
        """The last hidden states, [T, hidden]."""
        embeddings = self.decoder.embed_tokens(torch.from_numpy(tokens.ids).to(self.device))
        visual = torch.from_numpy(tokens.slots >= 0).to(self.device)
        features = self._visual_rows(tokens, embeddings)
        embeddings = embeddings.masked_scatter(visual[:, None], features[:, 0])
        positions = torch.from_numpy(tokens.positions).to(self.device)
        inputs = self.processor.family.decoder_inputs(positions, visual, features[:, 1:])
        output = self.decoder(
            inputs_embeds=embeddings[None], use_cache=False, layout=layout, **inputs
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def features(self, pictures: Sequence[Picture]) -> list[Tensor]:
        """[tokens, levels, hidden] for each picture; from the cache unless gradients need them."""
        family = self.processor.family
        if self.processor.settings.train_vision and torch.is_grad_enabled():
            return family.features(self.model, pictures, self.device)
        missing = [each for each in pictures if each.digest not in self._features]
        while missing:
            count = max(1, _IMAGE_TOKENS_AT_ONCE // (missing[0].rows * missing[0].columns))
            # On a CPU a batch is no faster, and would make the features depend on their company.
            count = 1 if self.device.type == "cpu" else count
            batch, missing = missing[:count], missing[count:]
            with torch.no_grad():
                computed = family.features(self.model, batch, self.device)
            for picture, features in zip(batch, computed, strict=True):
                self._features[picture.digest] = features.clone()
                self._feature_bytes += features.nbytes
        for picture in pictures:
            self._features.move_to_end(picture.digest)
        found = [self._features[each.digest] for each in pictures]
        while self._feature_bytes > _FEATURE_CACHE_BYTES:
            self._feature_bytes -= self._features.popitem(last=False)[1].nbytes
        return found

    def weights_changed(self) -> None:
        if self.processor.settings.train_vision:
            self._features.clear()
            self._feature_bytes = 0

    def _visual_rows(self, tokens: Tokens, like: Tensor) -> Tensor:
        """[image tokens, levels, hidden]"""
        visual = tokens.slots >= 0
        keys, owners = np.unique(tokens.keys[visual], return_inverse=True)
        if not len(keys):
            return like.new_zeros(0, 1, like.shape[-1])
        features = self.features([tokens.pictures[key] for key in keys.tolist()])
        starts = np.cumsum([0, *map(len, features)])
        rows = torch.from_numpy(starts[owners] + tokens.slots[visual]).to(self.device)
        return torch.cat(features)[rows].to(like.dtype)

    def _choose_trained(self) -> None:
        """Marks what trains. It is also what a version holds, if there are adapters."""
        settings = self.processor.settings
        if not settings.lora_rank:
            self.model.requires_grad_(settings.train_vision)
            self.decoder.requires_grad_(True)
            self.model.lm_head.requires_grad_(True)
            return
        from peft import inject_adapter_in_model

        from surfrl.models.adapters import adapter_config

        linear = {
            name.rpartition(".")[2]
            for name, module in self.decoder.named_modules()
            if isinstance(module, nn.Linear)
        }
        if unknown := sorted(set(settings.lora_targets) - linear):
            raise InputError(
                f"model.lora_targets: no layer is named {unknown[0]}. "
                f"Choose from {', '.join(sorted(linear))}."
            )
        inject_adapter_in_model(adapter_config(self.processor), self.model, low_cpu_mem_usage=True)
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
