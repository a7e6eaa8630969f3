"""A version as a folder that plain transformers loads."""

import json
from pathlib import Path

import torch
import transformers
import yaml
from peft import PeftModel

from surfrl.config.schema import Config
from surfrl.models.processor import Processor


def write_model(config: Config, version: Path, out: Path) -> None:
    """Adapters are merged in float32, since bfloat16 would round much of them away."""
    transformers.logging.disable_progress_bar()
    processor, load = Processor(config.model), transformers.AutoModelForImageTextToText
    if config.model.lora_rank:
        base = load.from_pretrained(processor.folder, dtype=torch.float32)
        model = PeftModel.from_pretrained(base, version).merge_and_unload()
    else:
        model = load.from_pretrained(version, dtype=torch.float32)
    model.generation_config.eos_token_id = processor.end_id
    model.save_pretrained(out)
    processor.tokenizer.save_pretrained(out)
    settings = processor.family.processor_settings()
    images = settings["image_processor"]
    settings["processor_class"] = images.get("processor_class")
    (out / "preprocessor_config.json").write_text(json.dumps(images, indent=2))
    (out / "processor_config.json").write_text(json.dumps(settings, indent=2))
    # How the agent was prompted, for `surfrl eval` and `surfrl.api.play`.
    prompted = config.model_dump(
        mode="json",
        include={
            "model": {"image_side", "max_prompt_tokens"},
            "agent": True,
            "tasks": {"max_steps"},
            "rollout": {"max_tokens", "temperature"},
        },
    )
    (out / "surfrl.yaml").write_text(yaml.safe_dump(prompted, sort_keys=False))
