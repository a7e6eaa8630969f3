"""The browsers service."""

from pathlib import Path

from pydantic import Field

from surfrl.config.section import Section


class BrowsersConfig(Section):
    """Chromium and its pages."""

    pages: int = Field(default=8, ge=1, le=1024)
    """The most leases that one node holds at a time."""
    executable: Path | None = None
    """Chromium or Chrome. By default, one on the PATH, or else Playwright's."""
    step_seconds: float = Field(default=30, gt=0)
    """The deadline for opening a page, and for each action."""
    omniboxes_port: int | None = Field(default=None, ge=1, le=65535)
    """Also serve the Omniboxes HTTP API on this port, with the key in `CPU_CLUSTER_TOKEN`."""
    omniboxes_url: str | None = None
    """An Omniboxes cluster to use in place of the browsers service."""
