"""Python, torch, CUDA, attention kernels and the engine."""

import platform
import shutil
from collections.abc import Iterator, Sequence

from surfrl.config.schema import Config
from surfrl.doctor.environments import Environment, known_faults
from surfrl.doctor.findings import Finding
from surfrl.host.gpus import Gpu

_LEAST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
_FOR_MODELS = ("torch", "transformers", "peft", "llguidance", "safetensors")


def check_own(config: Config, own: Environment, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    yield Finding("ok", "python", own.python)
    for pin in own.unmet("surfrl"):
        yield Finding("error", "packages", f"surfrl needs {pin}", "make install")
    if config.services.learner and config.services.inference:
        yield Finding("ok", "torch", "not needed here: the learner and inference run elsewhere")
        return
    if missing := [name for name in _FOR_MODELS if name not in own.versions]:
        fix = "pip install 'surfrl[learner,inference]'"
        yield Finding("error", "packages", f"missing: {', '.join(missing)}", fix)
        return
    yield Finding("ok", "packages", ", ".join(f"{n} {own.versions[n]}" for n in _FOR_MODELS[1:]))
    yield from known_faults("packages", own)
    yield from _check_torch("torch", own, gpus, "pip install -r locks/torch.txt")
    if not gpus:
        yield Finding("ok", "attention", "SDPA")
        if platform.machine() == "x86_64" and not shutil.which("gcc"):
            text = "without a compiler, small models do not run on the faster CPU kernels"
            yield Finding("note", "kernels", text, "install gcc 10 or later")
    elif flash := own.versions.get("flash-attn"):
        yield Finding("ok", "attention", f"flash-attn {flash}, and flex for shared prefixes")
    else:
        yield Finding("ok", "attention", "flex attention, and SDPA for images")


def check_engine(name: str, engine: Environment, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    build = f"scripts/engines.sh {'cuda' if gpus else 'cpu'} {name}"
    if name not in engine.versions:
        yield Finding("error", "engine", f"{name} is missing", f"{build}, or set inference.python")
        return
    yield Finding("ok", "engine", f"{name} {engine.versions[name]} on Python {engine.python}")
    yield from known_faults("engine", engine)
    for pin in engine.unmet(name):
        fix = f"give it an environment of its own: {build}"
        yield Finding("error", "engine", f"{name} needs {pin}", fix)
    yield from _check_torch("engine", engine, gpus, build)
    if engine.cuda and not engine.stand_ins:
        text = f"{name} compiles kernels when it starts, and finds no nvcc"
        missing = Finding("error", "engine", text, f"{build}, or set CUDA_HOME to a CUDA toolkit")
        yield Finding("ok", "engine", f"nvcc at {engine.nvcc}") if engine.nvcc else missing
    if gpus and engine.stand_ins:
        yield Finding("error", "engine", "built with the stand-in kernels for CPUs", build)
    elif gpus and (version := engine.versions.get("flashinfer-python")):
        yield Finding("ok", "engine", f"FlashInfer {version}")
    elif gpus:
        yield Finding("error", "engine", "FlashInfer is missing", build)
    elif engine.stand_ins:
        fix = "to train on a CPU, set inference.engine=embedded"
        yield Finding("warning", "engine", "on the CPU with stand-in kernels, for tests", fix)
    elif engine.cuda:
        fix = "check the driver and the container's GPUs; or set inference.engine=embedded"
        yield Finding("error", "engine", "its kernels need a GPU, and there is none", fix)


def _check_torch(
    subject: str, environment: Environment, gpus: Sequence[Gpu], fix: str
) -> Iterator[Finding]:
    versions, cuda = environment.versions, environment.cuda
    torch = f"torch {versions.get('torch', 'is missing')}"
    if cuda is None:
        if gpus:
            yield Finding("error", subject, f"{torch} has no CUDA, so the GPUs would idle", fix)
        else:
            yield Finding("ok", subject, f"{torch} for the CPU")
        return
    major = cuda.partition(".")[0]
    cudnn = versions.get(f"nvidia-cudnn-cu{major}", "from the system")
    yield Finding("ok", subject, f"{torch}, CUDA {cuda}, cuDNN {cudnn}")
    least = _LEAST_DRIVER.get(major, 0)
    if gpus and int(gpus[0].driver.partition(".")[0]) < least:
        text = f"CUDA {cuda} needs driver {least} or later, not {gpus[0].driver}"
        yield Finding("error", subject, text, "upgrade the NVIDIA driver")
