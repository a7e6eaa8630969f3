"""One real training with every sink on, watched by a real OTLP receiver."""

import json
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from surfrl.runs.journal import Journal
from tests.metrics import from_tensorboard, from_wandb, offline_wandb
from tests.processes import surfrl


class Receiver:
    def __init__(self, reply):
        self.requests, self._reply = [], reply

    def Export(self, request, _context):
        self.requests.append(request)
        return self._reply


@contextmanager
def collector():
    traces = Receiver(trace_service_pb2.ExportTraceServiceResponse())
    metrics = Receiver(metrics_service_pb2.ExportMetricsServiceResponse())
    server = grpc.server(ThreadPoolExecutor(4))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(traces, server)
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(metrics, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}", traces.requests, metrics.requests
    finally:
        server.stop(0).wait()


def attributes(item):
    return {each.key: each.value.string_value or each.value.int_value for each in item.attributes}


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines() if line.startswith("{")]


def test_an_episode_is_traced_across_services_to_its_step_and_every_sink_agrees(tmp_path):
    folder = tmp_path / "run"
    with collector() as (endpoint, traces, metrics):
        result = surfrl(
            *("train", "smoke", f"run.dir={folder}", "run.steps=2", "eval.episodes=4"),
            *("rollout.groups_per_step=2", f"telemetry.otlp_endpoint={endpoint}"),
            *("telemetry.tensorboard=true", "telemetry.wandb_project=test"),
            env=os.environ | offline_wandb(tmp_path),
        )
    assert result.returncode == 0, result.stderr
    with closing(Journal(folder)) as journal:
        run = journal.fact("run")
        step, batch = next((n, batch) for n in (1, 2) if (batch := journal.batch(n)))
        trained = [journal.episode(id).traceparent.split("-")[1] for id, _, _ in batch]

    services, spans = defaultdict(set), []
    for resource in (each for request in traces for each in request.resource_spans):
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            services[span.trace_id.hex()].add(attributes(resource.resource)["service.name"])
            spans.append(span)
    names = {f"surfrl-{name}" for name in ("coordinator", "browsers", "inference", "checkpoints")}
    assert [services[trace] for trace in trained] == [names] * len(trained)
    [learning] = [s for s in spans if s.name == "learner step" and attributes(s)["step"] == step]
    assert [link.trace_id.hex() for link in learning.links] == trained
    assert "surfrl-learner" in services[learning.trace_id.hex()]
    assert not [span.name for span in spans if "Health" in span.name]

    [root] = [s for s in spans if s.name == "episode" and s.trace_id.hex() == trained[0]]
    logged = [
        e for e in json_lines(folder / "logs/coordinator.log") if e.get("trace") == trained[0]
    ]
    assert {(e["run"], e["episode"]) for e in logged} == {(run, attributes(root)["episode"])}
    taken = [e for e in json_lines(folder / "logs/learner.log") if e.get("step") == step]
    assert {(e["run"], e.get("trace")) for e in taken} == {(run, learning.trace_id.hex())}

    lines = json_lines(folder / "metrics.jsonl")
    rates = [(line["step"], pytest.approx(line["success_rate"])) for line in lines]
    assert from_tensorboard(folder, "success_rate") == rates
    assert from_wandb(folder, "success_rate") == rates
    points = [
        point
        for request in metrics
        for resource in request.resource_metrics
        for scope in resource.scope_metrics
        for metric in scope.metrics
        if metric.name == "surfrl.episodes"
        for point in metric.gauge.data_points
    ]
    assert (attributes(points[-1]), points[-1].as_int) == ({"run": run}, lines[-1]["episodes"])
