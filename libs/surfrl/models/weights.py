"""Filling a policy from safetensors files, one tensor, or one shard of it, at a time."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from blake3 import blake3
from safetensors import SafetensorError, safe_open
from torch import Tensor

from surfrl.errors import InputError, RunError
from surfrl.host.files import scratch_folder
from surfrl.models.adapters import merge_adapter
from surfrl.models.folders import ADAPTER_WEIGHTS
from surfrl.models.policy import Policy
from surfrl.models.processor import Processor, quietly
from surfrl.telemetry.logs import log

_QUANTISED = ("F8", "F6", "F4", "I8", "U8")  # how safetensors' names of such types begin


def base_tensors(policy: Policy) -> dict[str, Tensor]:
    """The model's own parameters and stored buffers, by their names in its checkpoint."""
    return _by_stored_name(policy.model, policy.processor)


def adapter_tensors(policy: Policy) -> dict[str, Tensor]:
    return {
        f"base_model.model.{name.replace('.default', '')}": parameter
        for name, parameter in policy.model.named_parameters()
        if ".lora_" in name
    }


def version_tensors(policy: Policy) -> dict[str, Tensor]:
    """What a version holds: the adapters if there are any, and otherwise the whole model."""
    return adapter_tensors(policy) or base_tensors(policy)


def load_base(policy: Policy, seed: int = 0) -> None:
    """Gives the policy memory and makes it version 0, with adapters that change nothing yet."""
    if any(parameter.is_meta for parameter in policy.parameters()):
        allocate(policy, policy.device)
    _load_checkpoint(base_tensors(policy), policy.processor)
    reset_adapters(policy, seed)
    policy.base_loaded()


def reset_adapters(policy: Policy, seed: int) -> None:
    for name, tensor in adapter_tensors(policy).items():
        start = torch.zeros(tensor.shape)
        if ".lora_A." in name:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            start.uniform_(-(tensor.shape[1] ** -0.5), tensor.shape[1] ** -0.5, generator=generator)
        fill(tensor, start)


def allocate(policy: Policy, device: torch.device) -> None:
    """Memory for the parameters on `device`. Buffers keep their values, and ties hold."""
    buffers = dict(policy.named_buffers(remove_duplicate=False))
    embeddings, output = policy.model.get_input_embeddings(), policy.model.get_output_embeddings()
    tied = output.weight is embeddings.weight
    policy.to_empty(device=device)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(policy.get_submodule(owner), attribute, buffer.to(policy.device))
    if tied:
        output.weight = embeddings.weight


def load_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Reads every one of the tensors from a version's files, or fails before changing any."""
    with opened_tensors(sorted(folder.glob("*.safetensors"))) as found:
        for name, tensor in tensors.items():
            if name not in found or found[name].get_shape() != list(tensor.shape):
                raise RunError(f"{folder} has no tensor {name} of shape {list(tensor.shape)}.")
        for name, tensor in tensors.items():
            fill(tensor, found[name])


def read_base(processor: Processor, dtype: torch.dtype | str) -> Any:
    """The model as transformers loads it. If it is an adapter, that is merged in float32."""
    if not processor.adapter:
        return read_model(processor, processor.folder, dtype)
    # From a folder with both, transformers would attach the adapter unmerged and unchecked.
    with scratch_folder("base") as alone:
        for path in processor.folder.iterdir():
            if not path.name.startswith("adapter_"):
                (alone / path.name).symlink_to(path)
        return merge_adapter(read_model(processor, alone, torch.float32), processor.adapter)


def read_model(processor: Processor, folder: Path, dtype: torch.dtype | str) -> Any:
    """transformers would fill a missing tensor with noise and go on. This refuses."""
    name, auto_class = processor.settings.name, getattr(transformers, processor.family.auto_class)
    try:
        with quietly():
            model, report = auto_class.from_pretrained(
                folder, dtype=dtype, use_safetensors=True, output_loading_info=True
            )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"model.name: cannot load the weights of '{name}': {cause}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.name: the weights of '{name}' lack {len(missing)} tensors, such as "
            f"{missing[0]}. Download or save the model again."
        )
    if unused := sorted(report["unexpected_keys"]):
        log.warning("the model has no use for some tensors", count=len(unused), first=unused[:5])
    return model


def local_part(tensor: Tensor) -> tuple[Tensor, slice]:
    """This rank's rows of a tensor, which FSDP may have sharded, and which rows they are."""
    mesh = getattr(tensor, "device_mesh", None)
    if mesh is None:
        return tensor.detach(), slice(0, len(tensor) if tensor.ndim else 1)
    local: Tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
    axis = mesh.ndim - 1  # an axis before it holds copies
    return local, shard_rows(len(tensor), mesh.get_local_rank(axis), mesh.size(axis))


def shard_rows(length: int, shard: int, shards: int) -> slice:
    """As FSDP cuts: equal parts, rounded up, so that the last ones may be short or empty."""
    each = -(-length // shards)
    return slice(min(length, each * shard), min(length, each * (shard + 1)))


def fill(tensor: Tensor, whole: Any) -> None:
    """Copies this rank's rows from anything that can be sliced."""
    local, rows = local_part(tensor)
    if local.numel():
        local.copy_(whole[rows] if local.ndim else whole[...])


def tensor_digest(tensor: Tensor) -> str:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return blake3(data.numpy().data).hexdigest(8)


@contextlib.contextmanager
def opened_tensors(files: list[Path]) -> Iterator[dict[str, Any]]:
    """The files' tensors by name. One is read only as far as it is sliced."""
    with contextlib.ExitStack() as stack:
        found: dict[str, Any] = {}
        for path in files:
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} is no whole safetensors file: {error}") from None
            found |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        yield found


def _load_checkpoint(tensors: Mapping[str, Tensor], processor: Processor) -> None:
    """Files that hold exactly the expected tensors are streamed, so that a rank reads its own
    rows alone. Any other layout is left to transformers, which knows them all."""
    name = processor.settings.name
    files = sorted(processor.folder.glob("*.safetensors"))
    files = [path for path in files if path.name != ADAPTER_WEIGHTS]
    with opened_tensors(files) as found:
        for key, stored in found.items():
            if stored.get_dtype().startswith(_QUANTISED) and key.endswith("weight"):
                raise InputError(
                    f"model.name: '{name}' is quantised: {key} is of type {stored.get_dtype()}. "
                    "Use the model's bfloat16 checkpoint."
                )
        shapes = {key: stored.get_shape() for key, stored in found.items()}
        expected = {key: list(tensor.shape) for key, tensor in tensors.items()}
        if shapes == expected and not (processor.adapter or _repeat_a_tensor(files)):
            for key, tensor in tensors.items():
                fill(tensor, found[key])
            return
    loaded = _by_stored_name(read_base(processor, "auto"), processor)
    if odd := sorted(loaded.keys() ^ tensors.keys()):
        raise InputError(
            f"model.name: the weights of '{name}' do not fit its config.json, at {odd[0]}. "
            "If that is the output layer, correct tie_word_embeddings."
        )
    for key, tensor in tensors.items():
        fill(tensor, loaded[key].detach())


def _repeat_a_tensor(files: list[Path]) -> bool:
    """Then an older save lies beside the model's own, and only the index tells which is which."""
    names = []
    for path in files:
        with opened_tensors([path]) as found:
            names += list(found)
    return len(set(names)) < len(names)


def _by_stored_name(model: Any, processor: Processor) -> dict[str, Tensor]:
    stored = model.state_dict(keep_vars=True)
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in stored]
    return {
        processor.family.stored_name(name.replace(".base_layer", "")): tensor
        for name, tensor in [*model.named_parameters(), *buffers]
        if ".lora_" not in name
    }
