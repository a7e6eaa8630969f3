"""The inference service."""

from typing import Literal

from pydantic import Field

from surfrl.config.section import Section


class InferenceConfig(Section):
    """The engine that samples."""

    engine: Literal["embedded", "sglang", "vllm"] = "embedded"
    """The back end."""
    replicas: int = Field(default=1, ge=1, le=256)
    """How many replicas `surfrl train` starts."""
    threads: int | None = Field(default=None, ge=1)
    """CPU threads. By default, half of the cores."""
    max_requests: int = Field(default=1024, ge=1)
    """The most requests in flight on one replica; more are refused."""
    batch_tokens: int = Field(default=2048, ge=1)
    """The most new tokens that the embedded engine starts in one pass."""
    cache_mib: int = Field(default=512, ge=0)
    """The embedded engine's memory for prompt prefixes."""
    probe_tolerance: float | None = Field(default=None, gt=0)
    """The largest gap in log-probability that proves a version. By default 0.002 in float32, and
    0.25 in bfloat16."""
