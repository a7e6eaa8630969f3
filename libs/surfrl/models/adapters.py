"""LoRA adapters, in the format that peft and the engines read."""

import functools
import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from surfrl.errors import InputError
from surfrl.models.folders import ADAPTER_WEIGHTS
from surfrl.models.processor import Processor

_WIDE = 256  # inputs; a narrower layer has little to gain, and keeps peft's rounding


def adapter_config(processor: Processor) -> Any:
    from peft import LoraConfig

    settings = processor.settings
    return LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
        **_targets(processor),
    )


def _targets(processor: Processor) -> dict[str, Any]:
    settings, family = processor.settings, processor.family
    layers = rf"{family.language_model}\..*\.({'|'.join(settings.lora_targets)})"
    if not settings.connector_rank:
        return {"target_modules": layers}
    own = {family.connector: settings.connector_rank}  # as its alpha too, so it is not scaled
    pattern = f"{layers}|{family.connector}"
    return {"target_modules": pattern, "rank_pattern": own, "alpha_pattern": own}


def fuse_adapters(model: nn.Module) -> None:
    """peft scales and adds an adapter's wide output in passes of their own, forward and backward,
    which cost a CPU a tenth of its time. In float32, the last product of each way does both."""
    from peft.tuners.lora import Linear

    for layer in model.modules():
        base = layer.base_layer if isinstance(layer, Linear) else None
        wide = isinstance(base, nn.Linear) and base.in_features >= _WIDE
        if wide and layer.weight.dtype == torch.float32:
            layer.forward = functools.partial(_adapted, layer)


def _adapted(layer: Any, inputs: Tensor) -> Any:
    base, down, up = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    tensors = base.weight, base.bias, down.weight, up.weight
    return _Adapted.apply(inputs, *tensors, layer.scaling["default"])  # type: ignore[no-untyped-call]


class _Adapted(torch.autograd.Function):
    """A frozen linear layer with its adapter."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        rows = inputs.flatten(0, -2)
        narrow = nn.functional.linear(rows, down).mul_(scale)
        ctx.save_for_backward(rows, narrow, weight, down, up)
        ctx.scale = scale
        outputs = nn.functional.linear(inputs, weight, bias)
        outputs.view(len(rows), -1).addmm_(narrow, up.T)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, narrow, weight, down, up = ctx.saved_tensors
        wide, to_inputs = gradient.flatten(0, -2), None
        to_narrow = (wide @ up).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            to_inputs = (wide @ weight).addmm_(to_narrow, down).unflatten(0, gradient.shape[:-1])
        return to_inputs, None, None, to_narrow.T @ rows, wide.T @ narrow, None


def adapter_config_text(processor: Processor, base: str | None = None) -> str:
    """adapter_config.json. Engines want the targets as plain names, not as a pattern, but none of
    them is given an adapter on the connector."""
    settings, inside = processor.settings, processor.family.language_model
    names = {
        "target_modules": sorted(settings.lora_targets),
        "exclude_modules": rf"(?!{re.escape(inside)}\.).*",
    }
    return json.dumps(
        {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base or settings.name,
            "r": settings.lora_rank,
            "lora_alpha": settings.lora_alpha,
            **(_targets(processor) if settings.connector_rank else names),
            "bias": "none",
        },
        indent=1,
    )


def merge_adapter(model: Any, folder: Path) -> Any:
    """The transformers model with the folder's adapter in its weights, every tensor of it."""
    from peft import PeftConfig, PeftModel

    if not (folder / ADAPTER_WEIGHTS).exists():
        raise InputError(f"{folder} has no {ADAPTER_WEIGHTS}. Save the adapter as safetensors.")
    try:
        config = PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning:
            raise ValueError("it tunes the prompt, and only adapters of weights can be merged")
        config.base_model_name_or_path = None  # peft would look it up on the Hub
        with warnings.catch_warnings(action="ignore"):  # what matters of them is refused below
            adapted = PeftModel(model, config)
            report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    except (ValueError, TypeError, KeyError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"The adapter in {folder} does not fit its base: {cause}") from None
    if strays := [*report.missing_keys, *report.unexpected_keys]:
        raise InputError(
            f"The adapter in {folder} does not fit its base: {len(strays)} tensors are missing or "
            f"have no place in it, such as {strays[0]}."
        )
    return adapted.merge_and_unload()
