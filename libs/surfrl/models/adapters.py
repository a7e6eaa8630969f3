"""LoRA adapters, in the format that peft and the engines read."""

import json
from typing import Any

from surfrl.models.processor import Processor

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def adapter_config(processor: Processor) -> Any:
    from peft import LoraConfig

    settings = processor.settings
    layers = rf"{processor.family.language_model}\..*\.({'|'.join(settings.lora_targets)})"
    return LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
        target_modules=layers,
    )


def adapter_config_text(processor: Processor) -> str:
    """adapter_config.json. Engines want the targets as plain names, not as a pattern."""
    settings = processor.settings
    return json.dumps(
        {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": settings.name,
            "r": settings.lora_rank,
            "lora_alpha": settings.lora_alpha,
            "target_modules": sorted(settings.lora_targets),
            "exclude_modules": r".*\.(vision_model|visual)\..*",
            "bias": "none",
        },
        indent=1,
    )
