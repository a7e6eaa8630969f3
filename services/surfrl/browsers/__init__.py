"""The browsers service: leases on isolated Chromium pages."""
