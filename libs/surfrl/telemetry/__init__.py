"""Logs, traces and metric sinks."""
