"""The device, precision and threads to compute with."""

import os

import psutil
import torch

from surfrl.config.model import ModelConfig


def pick_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def pick_dtype(settings: ModelConfig, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return torch.bfloat16 if settings.dtype == "bfloat16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # emulated bfloat16 is several times slower than float32
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def pin_threads(threads: int | None, processes: int = 1) -> None:
    """Inference and the learner get half of the cores each: threads that contend are far slower."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(usable or 1, psutil.cpu_count(logical=False) or 1)
    torch.set_num_threads(threads or max(1, cores // 2 // processes))
