"""A transformers model, run on packed tokens with its image features cached, or plainly."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from cachetools import LRUCache
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from surfrl.errors import InputError
from surfrl.models import attention
from surfrl.models.cpu.llama import Llama
from surfrl.models.cpu.passes import speed_up
from surfrl.models.processor import Processor
from surfrl.models.tokens import Picture, Tokens

_FEATURE_CACHE_BYTES = 2**30
_IMAGE_TOKENS_AT_ONCE = 4096
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by model and transformers' version


class Policy(nn.Module):
    """Built without memory; `weights.load_base` fills it, after any sharding.

    A token's output is its last hidden state on the packed path, and its logits on the plain one.
    """

    def __init__(
        self,
        processor: Processor,
        device: torch.device,
        dtype: torch.dtype,
        compute_dtype: torch.dtype | None = None,  # if the weights are cast for the forward pass
    ) -> None:
        super().__init__()
        self.processor, self.device, self.packed = processor, device, processor.family.packed
        self.model: Any = self._build(dtype, compute_dtype or dtype)
        self._choose_trained()
        self.held_features: dict[str, Tensor] = {}  # by digest, for as long as a caller needs them
        # A batch is faster, but the last bits of features may then depend on their company.
        self.batch_images = device.type != "cpu"
        self.learns = False  # whether there will be backward passes
        self.needs_modules = False  # whether the layers have hooks, or are compiled
        self._llama: Llama | None = None
        self.reused_images = 0  # how often features came from a cache
        self._recent: LRUCache[str, Tensor] = LRUCache(_FEATURE_CACHE_BYTES, lambda f: f.nbytes)

    @property
    def decoder(self) -> Any:
        return self.model.get_submodule(self.processor.family.language_model)

    @property
    def layers(self) -> nn.ModuleList:
        lists = [each for each in self.decoder.modules() if isinstance(each, nn.ModuleList)]
        return lists[0]

    @property
    def connector(self) -> Any:
        """The layer after the vision tower if it has an adapter, and otherwise None."""
        adapted = self.processor.settings.connector_rank
        return self.model.get_submodule(self.processor.family.connector) if adapted else None

    @property
    def head(self) -> Tensor | None:
        """What turns outputs into logits; None if they are logits already."""
        return self.model.get_output_embeddings().weight if self.packed else None

    def states(self, tokens: Tokens, layout: attention.Layout) -> Tensor:
        """The packed path: the last hidden states, [T, hidden]."""
        embeddings = self.decoder.embed_tokens(torch.from_numpy(tokens.ids).to(self.device))
        visual = torch.from_numpy(tokens.slots >= 0).to(self.device)
        features = self._visual_rows(tokens, embeddings)
        embeddings = embeddings.masked_scatter(visual[:, None], features[:, 0])
        positions = torch.from_numpy(tokens.positions).to(self.device)
        inputs = self.processor.family.decoder_inputs(positions, visual, features[:, 1:])
        fits = inputs.keys() == {"position_ids"} and (self.learns or not torch.is_grad_enabled())
        if self._llama and fits:
            return self._llama(embeddings, inputs["position_ids"], layout)
        output = self.decoder(
            inputs_embeds=embeddings[None], use_cache=False, layout=layout, **inputs
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, tokens: Tokens, places: Sequence[int]) -> Tensor:
        """The plain path: [places, vocabulary] for one sequence."""
        return self._plain(tokens, 0, places, use_cache=False)[0]

    def continued(self, tokens: Tokens, start: int, cache: Any) -> tuple[Tensor, Any]:
        """The plain path: the last token's logits, and transformers' cache with all the tokens.

        `cache` holds the first `start` of them, and is changed. None starts a new one.
        """
        name = next((each for each in _CACHE_NAMES if each in self._arguments), None)
        if name is None or cache is None:
            start = 0
        given = {name: cache} if name else {}
        logits, output = self._plain(tokens, start, [len(tokens) - 1], use_cache=True, **given)
        return logits[0], next((output[each] for each in _CACHE_NAMES if each in output), None)

    def features(self, pictures: Sequence[Picture]) -> list[Tensor]:
        """[tokens, levels, hidden] for each picture; from a cache unless gradients need them.

        If `connector` trains, they are its inputs, so that the cache outlives an update.
        """
        family = self.processor.family
        compute = family.connector_inputs if self.connector else family.features
        if self.processor.settings.train_vision and torch.is_grad_enabled():
            return compute(self.model, pictures, self.device)
        found = {}
        for digest in (picture.digest for picture in pictures):
            known = self.held_features.get(digest, self._recent.get(digest))
            if known is not None:
                found[digest] = known.to(self.device)
        self.reused_images += len(found)
        missing = [each for each in pictures if each.digest not in found]
        while missing:
            count = max(1, _IMAGE_TOKENS_AT_ONCE // (missing[0].rows * missing[0].columns))
            count = count if self.batch_images else 1
            batch, missing = missing[:count], missing[count:]
            with torch.no_grad():
                computed = compute(self.model, batch, self.device)
            for picture, features in zip(batch, computed, strict=True):
                found[picture.digest] = features.clone()  # a view would keep its whole batch
                if features.nbytes <= _FEATURE_CACHE_BYTES:
                    self._recent[picture.digest] = found[picture.digest]
        return [found[each.digest] for each in pictures]

    @torch.no_grad()
    def base_loaded(self) -> None:
        """Makes anew all that was derived from the frozen weights."""
        self.forget_images()
        frozen = self.processor.settings.lora_rank and not self.needs_modules
        if frozen and self.packed:
            self._llama = None  # its memory goes first
            connector = self.processor.family.connector
            self._llama = speed_up(self.model, self.decoder, connector, self.learns)

    def weights_changed(self) -> None:
        if self.processor.settings.train_vision:
            self.forget_images()

    def forget_images(self) -> None:
        self._recent.clear()
        self.held_features = {}

    def _build(self, dtype: torch.dtype, compute_dtype: torch.dtype) -> Any:
        family = self.processor.family
        config = transformers.AutoConfig.from_pretrained(self.processor.folder)
        kernels: Any = None  # transformers' choice
        if self.packed and family.placeholder:
            flash = attention.has_flash_attention(self.device, compute_dtype)
            kernels = {"": "sdpa", "vision_config": "flash_attention_2" if flash else "sdpa"}
        elif getattr(config.get_text_config(), "attn_logit_softcapping", None):
            kernels = "eager"  # SDPA has no soft cap, and transformers would go on without it
        try:
            with init_empty_weights(include_buffers=False):
                model = getattr(transformers, family.auto_class).from_config(
                    config, attn_implementation=kernels, dtype=dtype
                )
        except ValueError:
            raise InputError(
                f"model.name: transformers' {family.auto_class} does not build a "
                f"{config.model_type} model. Use a chat model, or set model.family."
            ) from None
        model.tie_weights()
        if self.packed:
            model.get_submodule(family.language_model).config._attn_implementation = attention.NAME
        return model.eval()

    @functools.cached_property
    def _arguments(self) -> set[str]:
        return set(inspect.signature(self.model.forward).parameters)

    def _plain(
        self, tokens: Tokens, start: int, places: Sequence[int], **options: Any
    ) -> tuple[Tensor, Any]:
        new = tokens[start:]
        # The model would look for an image at a placeholder that was sampled as text.
        stray = (new.ids == self.processor.image_id) & (new.slots < 0)
        ids = np.where(stray, self.processor.end_id, new.ids)
        inputs = self.processor.family.model_inputs(tokens, start)
        inputs["input_ids"] = torch.from_numpy(ids)[None]
        for name, tensor in inputs.items():
            dtype = self.model.dtype if tensor.is_floating_point() else None
            options[name] = tensor.to(self.device, dtype)
        wanted = torch.tensor(list(places), device=self.device) - start
        if "logits_to_keep" in self._arguments:
            output = self.model(logits_to_keep=wanted, **options)
            return output.logits[0], output
        output = self.model(**options)
        return output.logits[0, wanted], output

    def _visual_rows(self, tokens: Tokens, like: Tensor) -> Tensor:
        """[image tokens, levels, hidden]"""
        visual = tokens.slots >= 0
        keys, owners = np.unique(tokens.keys[visual], return_inverse=True)
        if not len(keys):
            return like.new_zeros(0, 1, like.shape[-1])
        features = self.features([tokens.pictures[key] for key in keys.tolist()])
        starts = np.cumsum([0, *map(len, features)])
        rows = torch.from_numpy(starts[owners] + tokens.slots[visual]).to(self.device)
        own = torch.cat(features)[rows].to(like.dtype)
        return self.connector(own).to(like.dtype) if self.connector else own

    def _choose_trained(self) -> None:
        """Marks what trains. It is also what a version holds, if there are adapters."""
        settings = self.processor.settings
        if not settings.lora_rank:
            self.model.requires_grad_(settings.train_vision)
            self.decoder.requires_grad_(True)
            self.model.get_output_embeddings().requires_grad_(True)
            return
        from peft import inject_adapter_in_model

        from surfrl.models.adapters import adapter_config, fuse_adapters

        linear = {
            name.rpartition(".")[2]
            for name, module in self.layers.named_modules()
            if isinstance(module, nn.Linear | Conv1D)
        }
        if unknown := sorted(set(settings.lora_targets) - linear):
            raise InputError(
                f"model.lora_targets: no layer is named {unknown[0]}. "
                f"Choose from {', '.join(sorted(linear))}."
            )
        if settings.connector_rank and not self.processor.family.connector:
            raise InputError(
                f"The family of {settings.name} names no connector. Set model.connector_rank=0."
            )
        inject_adapter_in_model(adapter_config(self.processor), self.model, low_cpu_mem_usage=True)
        fuse_adapters(self.model)
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
