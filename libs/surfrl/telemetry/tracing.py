"""OpenTelemetry traces and metrics over OTLP. Without an endpoint they cost next to nothing."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import structlog
from opentelemetry import metrics, propagate, trace
from opentelemetry.context import Context

from surfrl.config.telemetry import TelemetryConfig

_FLUSH_SECONDS = 2
_MAX_LINKS = 16384  # a learner step links to every episode of its batch; the SDK's limit is 128
_providers: list[Any] = []
_COMPLAINT_SECONDS = 60
_sdk_log = logging.getLogger("opentelemetry")


class _Complaints(logging.Handler):
    """The SDK's warnings as JSON, and few: with the collector down, it warns at every retry."""

    _quiet_until = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _COMPLAINT_SECONDS
            structlog.get_logger().warning("telemetry has trouble", cause=record.getMessage())


def configure(service: str, config: TelemetryConfig) -> None:
    endpoint = config.otlp_endpoint or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not endpoint:
        return
    from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    _sdk_log.addHandler(_Complaints())
    resource = Resource.create({"service.name": f"surfrl-{service}"})
    limits = SpanLimits(max_links=_MAX_LINKS)
    tracer = TracerProvider(resource=resource, shutdown_on_exit=False, span_limits=limits)
    tracer.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint), max_queue_size=16384))
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(endpoint), 5000)
    meter = MeterProvider([reader], resource, shutdown_on_exit=False)
    trace.set_tracer_provider(tracer)
    metrics.set_meter_provider(meter)
    _providers.extend([tracer, meter])


def shutdown() -> None:
    """Sends what is left, without waiting long for a collector that is down."""
    _sdk_log.setLevel(logging.CRITICAL)  # a log's last line should be why the service ended
    threads = [threading.Thread(target=each.shutdown, daemon=True) for each in _providers]
    for thread in threads:
        thread.start()
    give_up = time.monotonic() + _FLUSH_SECONDS
    for thread in threads:
        thread.join(max(0, give_up - time.monotonic()))


def server_interceptors() -> list[Any]:
    if not _providers:
        return []
    from opentelemetry.instrumentation.grpc import aio_server_interceptor, filters

    return [aio_server_interceptor(filter_=filters.negate(filters.health_check()))]


def client_interceptors() -> list[Any]:
    if not _providers:
        return []
    from opentelemetry.instrumentation.grpc import aio_client_interceptors, filters

    return list(aio_client_interceptors(filter_=filters.negate(filters.health_check())))


@contextlib.contextmanager
def new_trace(name: str, links: Iterable[str] = (), **attributes: str | int) -> Iterator[str]:
    """Starts a trace linked to the given traceparents, and yields its own ("" when off)."""
    if not _providers:
        yield ""
        return
    linked = [
        trace.Link(
            trace.get_current_span(propagate.extract({"traceparent": each})).get_span_context()
        )
        for each in links
        if each
    ]
    with trace.get_tracer("surfrl").start_as_current_span(
        name, Context(), attributes=attributes, links=linked
    ):
        carrier: dict[str, str] = {}
        propagate.inject(carrier)
        yield carrier.get("traceparent", "")
