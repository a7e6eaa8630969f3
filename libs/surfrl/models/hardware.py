"""The device, precision and threads to compute with."""

import os

import psutil
import torch

from surfrl.config.model import ModelConfig
from surfrl.host.gpus import find_gpus
from surfrl.telemetry.logs import log

# Dense bfloat16 operations a second, from NVIDIA's data sheets. The first name that fits counts.
_PEAKS = {
    "B200": 2250e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
    "RTX 4090": 165e12,
}


def pick_device() -> torch.device:
    """The GPU of this rank, or the CPU on a machine without one."""
    if not torch.cuda.is_available():
        if gpus := find_gpus():
            log.warning("torch cannot use the GPU; run surfrl doctor", gpu=gpus[0].name)
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def pick_dtype(settings: ModelConfig, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return torch.bfloat16 if settings.dtype == "bfloat16" else torch.float32
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """None where it is not known."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for model, peak in _PEAKS.items() if model in name), None)


def pin_threads(threads: int | None, processes: int = 1, alone: bool = False) -> None:
    """Inference and the learner get half of the cores each, unless one works `alone`: threads that
    contend are far slower."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(usable or 1, psutil.cpu_count(logical=False) or 1)
    torch.set_num_threads(threads or max(1, cores // (1 if alone else 2) // processes))
