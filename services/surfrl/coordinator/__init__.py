"""The coordinator service: it owns a run, and calls the other four."""
