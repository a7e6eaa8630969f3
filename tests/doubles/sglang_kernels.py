"""Stands in for `sgl_kernel`, so that real SGLang starts on a CPU. scripts/engines.sh installs it.

The makers' wheel on PyPI holds CUDA kernels only and cannot be imported without a driver. Without
AMX, SGLang computes in plain torch, but it still imports its kernels by name.
"""

import importlib.machinery
import sys

import torch

# Qwen's image processor imports a sibling model that looks these up. Calling one is an error.
for _name in (
    "fused_sigmoid_mul",
    "fused_qk_gemma_rmsnorm",
    "fused_qk_gemma_rmsnorm_with_gate",
    "fused_qkvzba_split_reshape_cat_contiguous",
):
    torch.library.define(f"sgl_kernel::{_name}_cpu", "(Tensor x) -> Tensor")


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


# Its adapters ask for pinned memory, which only a driver can give.
torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
torch.Tensor.pin_memory = lambda self: self


def _absent(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise NotImplementedError(f"The kernel {name} does not run on this CPU.")

    return kernel


class _Submodules:
    def find_spec(self, name, path, target=None):
        # SGLang reads scalar_type on import, and has a fallback for when it is missing.
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = _absent


__getattr__ = _absent
__path__ = []
sys.meta_path.insert(0, _Submodules())
