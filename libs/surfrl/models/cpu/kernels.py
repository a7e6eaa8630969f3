"""The kernels in `c/`, compiled for this CPU when they are first needed."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor
from torch.nn import Parameter

from surfrl.host.files import cache_folder
from surfrl.models.hardware import has_bfloat16
from surfrl.telemetry.logs import log

UNIT = 16  # every width that a kernel meets is a multiple of this

_SOURCES = Path(__file__).with_name("c")
_COMPILE = ("gcc", "-O2", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing", "-fno-math-errno")
_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl")


class Kernels:
    """They take addresses, so a tensor's rows must be contiguous, in the type that C expects."""

    def __init__(self, library: Path, dtype: torch.dtype) -> None:
        self._library, self.dtype = ctypes.CDLL(str(library)), dtype

    def __call__(self, name: str, *arguments: Any) -> None:
        """An int goes as a long. The last argument, the number of threads, is added."""
        given = [_FOR_C.get(type(each), ctypes.byref)(each) for each in arguments]
        if getattr(self._library, name)(*given, torch.get_num_threads()):
            raise MemoryError(f"The kernel `{name}` found no memory to work in.")

    def empty(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=self.dtype)


_FOR_C: dict[type, Any] = {
    **dict.fromkeys((Tensor, Parameter), lambda tensor: ctypes.c_void_p(tensor.data_ptr())),
    int: ctypes.c_long,
    bool: ctypes.c_long,
    float: ctypes.c_float,
    type(None): ctypes.c_void_p,
}


def instructions(dtype: torch.dtype) -> tuple[str, ...]:
    """The compiler's flags for the best that this CPU has; none if the kernels cannot run on it."""
    if dtype == torch.bfloat16:
        return (*_AVX512, "-mavx512bf16") if has_bfloat16(torch.device("cpu")) else ()
    return {"AVX512": _AVX512, "AVX2": _AVX2}.get(torch.backends.cpu.get_cpu_capability(), ())


@functools.cache
def load_kernels(dtype: torch.dtype, flags: tuple[str, ...]) -> Kernels | None:
    """None, with a warning, if they cannot be compiled."""
    command, sources = [*_COMPILE, *flags], sorted(_SOURCES.iterdir())
    digest = blake3(repr([command, *(each.read_text() for each in sources)]).encode()).hexdigest(8)
    library = cache_folder() / f"kernels-{digest}.so"
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                draft = Path(scratch, library.name)
                files = [str(each) for each in sources if each.suffix == ".c"]
                subprocess.run([*command, *files, "-o", draft], check=True, capture_output=True)
                draft.replace(library)
        return Kernels(library, dtype)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", b"").decode(errors="replace")[:300] or str(error)
        log.warning("without its CPU kernels the model is slower; they need gcc 10", cause=cause)
        return None
