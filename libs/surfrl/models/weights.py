"""Filling a policy from safetensors files, one tensor, or one shard of it, at a time."""

import contextlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from surfrl.errors import RunError
from surfrl.models.policy import Policy


def base_tensors(policy: Policy) -> dict[str, Tensor]:
    """The model's own parameters, by their names in its checkpoint."""
    stored_name = policy.processor.family.stored_name
    return {
        stored_name(name.replace(".base_layer", "")): parameter
        for name, parameter in policy.model.named_parameters()
        if ".lora_" not in name
    }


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
    load_tensors(base_tensors(policy), policy.processor.folder)
    for name, tensor in adapter_tensors(policy).items():
        start = torch.zeros(tensor.shape)
        if ".lora_A." in name:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            start.uniform_(-(tensor.shape[1] ** -0.5), tensor.shape[1] ** -0.5, generator=generator)
        fill(tensor, start)
    policy.weights_changed()


def allocate(policy: Policy, device: torch.device) -> None:
    """Memory for the parameters on `device`. Buffers keep their values, and ties hold."""
    buffers = dict(policy.named_buffers())
    tied = policy.head is policy.decoder.embed_tokens.weight
    policy.to_empty(device=device)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(policy.get_submodule(owner), attribute, buffer.to(policy.device))
    if tied:
        policy.model.lm_head.weight = policy.decoder.embed_tokens.weight


def load_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Reads every one of the tensors from the folder's files, or fails before changing any."""
    with contextlib.ExitStack() as stack:
        found: dict[str, Any] = {}
        for path in sorted(folder.glob("*.safetensors")):
            file = stack.enter_context(safe_open(path, "pt"))
            found |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        for name, tensor in tensors.items():
            if name not in found or found[name].get_shape() != list(tensor.shape):
                raise RunError(f"{folder} has no tensor {name} of shape {list(tensor.shape)}.")
        for name, tensor in tensors.items():
            fill(tensor, found[name])


def local_part(tensor: Tensor) -> tuple[Tensor, slice]:
    """This rank's rows of a tensor, which FSDP may have sharded, and which rows they are."""
    mesh = getattr(tensor, "device_mesh", None)
    if mesh is None:
        return tensor.detach(), slice(None)
    local: Tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
    start = -(-len(tensor) // mesh.size()) * mesh.get_local_rank()
    return local, slice(start, start + len(local))


def fill(tensor: Tensor, whole: Any) -> None:
    """Copies this rank's rows from anything that can be sliced."""
    local, rows = local_part(tensor)
    if len(local):
        local.copy_(whole[rows])
