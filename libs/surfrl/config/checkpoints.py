"""The store, and what it keeps."""

from pydantic import Field

from surfrl.config.section import Section


class CheckpointsConfig(Section):
    """Where weights and screenshots go, and for how long."""

    url: str | None = None
    """A folder or `s3://bucket/prefix`. By default, `store` in the run folder."""
    keep_last: int = Field(default=3, ge=1)
    """How many of the newest weight versions to keep."""
    keep_best: int = Field(default=1, ge=0)
    """How many versions to keep for their training success rate."""
    keep_every: int = Field(default=0, ge=0)
    """Also keep every Nth version; 0 for none."""
    keep_screenshots: int | None = Field(default=None, ge=0)
    """Keep screenshots only of evaluations, of kept versions and of this many last learner steps.
    By default all are kept."""
