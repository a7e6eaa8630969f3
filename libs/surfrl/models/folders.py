"""From a model's name to its folder on this machine. This needs no torch."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from surfrl.config.model import TINY_MODELS, ModelConfig
from surfrl.errors import InputError
from surfrl.host.files import cache_folder
from surfrl.models.families import family_name

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
TINY_EDITION = 3  # rises when the tiny models change, so that no stale copy is used

_TINY_FAMILIES = {name: name.removeprefix("tiny-") for name in TINY_MODELS}


def model_type(name: str) -> str:
    """Checks that the model exists and can be trained, without loading torch or any weights."""
    return name if name in TINY_MODELS else str(model_description(name)["model_type"])


def require_usable(settings: ModelConfig, screenshots: bool) -> None:
    """The same, and that it can be shown what the agent's prompt holds."""
    model_type(settings.name)
    if screenshots and (settings.family or model_family(settings.name)) == "text":
        raise InputError(f"{settings.name} reads text only. Set agent.screenshots=false.")


def model_family(name: str) -> str:
    """The shipped family that fits the model."""
    return _TINY_FAMILIES.get(name) or family_name(model_description(name))


def model_description(name: str) -> dict[str, Any]:
    """The model's config.json, or its base's if it is an adapter."""
    if name in TINY_MODELS:
        return _read_json(name, _tiny_folder(name) / "config.json")
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _hub_description(name).parent
        base = None if (folder / "config.json").exists() else adapter_base(folder)
    else:
        base = adapter_base(folder)
    if base:
        return _base_description(name, base)
    description = _read_json(name, folder / "config.json")
    if not description.get("model_type"):
        raise InputError(f"model.name: the config.json of '{name}' names no model_type.")
    if description.get("is_encoder_decoder"):
        raise InputError(f"model.name: '{name}' is an encoder-decoder. Use a chat model.")
    for part in (description, description.get("text_config") or {}):
        if quantisation := part.get("quantization_config"):
            raise InputError(
                f"model.name: '{name}' is quantised ({quantisation.get('quant_method')}), and "
                "surfrl computes with plain weights. Use the model's bfloat16 checkpoint."
            )
    return description


def model_folder(name: str) -> Path:
    """The model's files, downloaded or made on first use."""
    if name in TINY_MODELS:
        return _tiny_folder(name)
    model_type(name)
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser().resolve()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=MODEL_FILES))
    except Exception as error:
        raise InputError(f"model.name: cannot download '{name}': {error}") from None


def adapter_base(folder: Path) -> str | None:
    """The model whose weights a PEFT adapter's folder needs; None if it needs no other."""
    file = folder / ADAPTER_CONFIG
    if not file.exists() or any(folder.glob("model*.safetensors")):
        return None
    base = _read_json(str(folder), file).get("base_model_name_or_path")
    if not base:
        raise InputError(f"model.name: {file} names no base. Set its base_model_name_or_path.")
    return str(base)


def _base_description(name: str, base: str) -> dict[str, Any]:
    try:
        if (Path(base).expanduser() / ADAPTER_CONFIG).exists():
            raise InputError(f"'{base}' holds an adapter itself. Merge that one first.")
        return model_description(base)
    except InputError as error:
        cause = str(error).removeprefix("model.name: ")
        raise InputError(
            f"model.name: '{name}' is an adapter, whose {ADAPTER_CONFIG} names a base that cannot "
            f"be used: {cause}"
        ) from None


def _read_json(name: str, file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"model.name: '{name}' has no readable {file.name}.") from None


def _hub_description(name: str) -> Path:
    """The config.json of a model on the Hub, or the adapter_config.json of an adapter."""
    advice = f"Give a folder, a Hub id such as Qwen/Qwen3-VL-8B-Instruct, or {TINY_MODELS[0]}."
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise InputError(f"model.name: there is no model '{name}'. {advice}")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        for file in ("config.json", ADAPTER_CONFIG):
            if isinstance(cached := try_to_load_from_cache(name, file), str):
                return Path(cached)
        try:
            return Path(hf_hub_download(name, "config.json"))
        except RemoteEntryNotFoundError:
            return Path(hf_hub_download(name, ADAPTER_CONFIG))
    except Exception as error:
        raise InputError(
            f"model.name: cannot get '{name}' from the Hub ({type(error).__name__}). "
            f"Check the name, the network and HF_TOKEN. {advice}"
        ) from None


def _tiny_folder(name: str) -> Path:
    cache = cache_folder()
    folder = cache / f"{name}-{TINY_EDITION}"
    if not folder.is_dir():
        from surfrl.models.tiny import write_tiny_model

        cache.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=cache))
        write_tiny_model(name, draft)
        try:
            draft.rename(folder)
        except OSError:  # another service made it first
            shutil.rmtree(draft)
    return folder
