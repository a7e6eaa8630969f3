"""The inference service."""

import sys
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from surfrl.config.section import Free, Section

MAX_TOP_K = 64  # a sample lists the tokens that each of its own was drawn among


class InferenceConfig(Section):
    """The engine that samples."""

    engine: Free[Literal["embedded", "sglang", "vllm"]] = "embedded"
    """The back end."""
    replicas: Free[int] = Field(default=1, ge=1, le=256)
    """How many replicas `surfrl train` starts."""
    threads: Free[int | None] = Field(default=None, ge=1)
    """CPU threads. By default, half of the cores."""
    max_requests: Free[int] = Field(default=1024, ge=1)
    """The most requests in flight on one replica; more are refused."""
    batch_tokens: Free[int] = Field(default=2048, ge=1)
    """The most new tokens that the embedded engine starts in one pass."""
    cache_mib: Free[int] = Field(default=512, ge=0)
    """The embedded engine's memory for prompt prefixes, and SGLang's for image features."""
    cache_tokens: Free[int | None] = Field(default=None, ge=1024)
    """The tokens whose keys and values SGLang or vLLM keeps. This fixes its share of a GPU, so that
    it can run beside the learner. By default it fills its GPUs."""
    probe_tolerance: Free[float | None] = Field(default=None, gt=0)
    """The largest gap in log-probability that proves a version. By default 0.002 in float32, and
    0.25 in bfloat16."""
    url: Free[str | None] = Field(default=None, pattern=r"^https?://[^\s/@?#]+/?$")
    """A running SGLang or vLLM to attach to, such as `http://127.0.0.1:30000`. By default the
    service launches its own."""
    python: Free[Path | None] = None
    """The Python of the environment that holds SGLang or vLLM. By default that of `.envs/ENGINE`
    beside surfrl's own environment, as scripts/engines.sh makes it, or else surfrl's."""
    arguments: Free[tuple[str, ...]] = ()
    """More arguments for a launched engine. They come last, so they override surfrl's."""
    tensor_parallel: Free[int] = Field(default=1, ge=1, le=16)
    """The GPUs that each SGLang or vLLM replica spans."""
    receive: Free[Literal["store", "gloo", "nccl"]] = "store"
    """How a replica gets each version: from the store, or straight from the learner over that back
    end of torch.distributed. `nccl` needs a GPU of its own for each replica."""
    transfer: Free[str] = Field(default="folder", pattern=r"^(folder|broadcast|.+:\w+)$")
    """How full weights reach the engine: in a local `folder`; by `broadcast`, for an attached
    SGLang that cannot see the service's disk; or by a class named as `module:attribute`."""

    @model_validator(mode="after")
    def _fits_the_engine(self) -> Self:
        external = self.url or self.arguments or self.tensor_parallel > 1 or ":" in self.transfer
        if self.engine == "embedded" and external:
            raise ValueError(
                "url, arguments, transfer and tensor_parallel need inference.engine=sglang or vllm"
            )
        if self.url and self.replicas > 1:
            raise ValueError(
                "inference.url is one replica's engine; for several, run `surfrl serve inference` "
                "for each and list them in services.inference"
            )
        if self.transfer == "broadcast" and self.engine != "sglang":
            raise ValueError("inference.transfer=broadcast needs inference.engine=sglang")
        return self

    def engine_python(self) -> Path:
        if self.python:
            return self.python.expanduser()
        made = Path(sys.prefix).parent / ".envs" / self.engine / "bin" / "python"
        return made if made.exists() else Path(sys.executable)
