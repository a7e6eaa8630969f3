"""Every RPC of every service, without a token, with a wrong one, and with bad input."""

import contextlib
import os
import random

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from surfrl.config.loading import load_config
from surfrl.coordinator.requests import requested_config
from surfrl.errors import InputError
from surfrl.v1 import browsers_pb2, checkpoints_pb2, coordinator_pb2, inference_pb2, learner_pb2
from tests.processes import service

TOKEN = "a token with $ and !"
RIGHT = [("authorization", f"Bearer {TOKEN}")]
PROTOS = {
    "checkpoints": checkpoints_pb2,
    "browsers": browsers_pb2,
    "inference": inference_pb2,
    "learner": learner_pb2,
    "coordinator": coordinator_pb2,
}
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("guards"), os.environ | {"SURFRL_TOKEN": TOKEN}
    settings, opened = [f"run.dir={folder}/run"], {}
    with contextlib.ExitStack() as stack:
        for name in PROTOS:
            running = stack.enter_context(service(name, *settings, config="smoke", env=env))
            settings += [f"services.checkpoints={running.address}"] * (name == "checkpoints")
            options = [("grpc.enable_http_proxy", 0)]
            opened[name] = stack.enter_context(grpc.insecure_channel(running.address, options))
        yield opened


def methods(name):
    [described] = PROTOS[name].DESCRIPTOR.services_by_name.values()
    return described.methods


def code(channel, method, payload, metadata):
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    try:
        list(call(iter([payload]), metadata=metadata, timeout=120))
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


def serving(channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60)
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def nonsense(descriptor, rng, depth=0):
    """A well-formed message with absurd values."""
    message = message_factory.GetMessageClass(descriptor)()
    for field in descriptor.fields:
        if field.message_type and (depth > 2 or field.message_type.GetOptions().map_entry):
            continue
        if field.message_type:
            inner, target = (
                nonsense(field.message_type, rng, depth + 1),
                getattr(message, field.name),
            )
            target.append(inner) if field.is_repeated else target.CopyFrom(inner)
            continue
        value = rng.choice(
            {
                field.TYPE_STRING: ["", "../../x", "x", "\0", "{", "é" * 5000],
                field.TYPE_BYTES: [b"", b"\xff"],
                field.TYPE_BOOL: [True, False],
                field.TYPE_DOUBLE: [float("nan"), -1, 1e300],
                field.TYPE_FLOAT: [float("nan"), 1],
                field.TYPE_UINT64: [0, 2**64 - 1],
            }.get(field.type, [-1, 0, 1, 2**31 - 1])
        )
        if field.is_repeated:
            getattr(message, field.name).append(value)
        else:
            setattr(message, field.name, value)
    return message


@pytest.mark.parametrize("name", PROTOS)
def test_all_but_health_needs_the_token(channels, name):
    reflection = descriptor_pool.Default().FindMethodByName(
        "grpc.reflection.v1alpha.ServerReflection.ServerReflectionInfo"
    )
    for method in [*methods(name), reflection]:
        for metadata in ([], [("authorization", "Bearer wrong")], [("authorization", TOKEN)]):
            assert code(channels[name], method, b"", metadata) == Code.UNAUTHENTICATED
    assert serving(channels[name])


@pytest.mark.parametrize("name", PROTOS)
def test_reflection_names_the_service(channels, name):
    stub = reflection_pb2_grpc.ServerReflectionStub(channels[name])
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    [reply] = stub.ServerReflectionInfo(iter([request]), metadata=RIGHT)
    listed = [each.name for each in reply.list_services_response.service]
    assert f"surfrl.v1.{name.title()}Service" in listed


@pytest.mark.parametrize("name", PROTOS)
def test_malformed_and_absurd_requests_are_refused_and_the_service_stays_up(channels, name):
    rng = random.Random(0)
    for method in methods(name):
        assert code(channels[name], method, b"\xff\xff\xff", RIGHT) == Code.INVALID_ARGUMENT
        for _ in range(25):
            request = nonsense(method.input_type, rng)
            status = code(channels[name], method, request.SerializeToString(), RIGHT)
            assert status not in (Code.INTERNAL, Code.UNKNOWN, Code.UNAVAILABLE), str(request)[:500]
    assert serving(channels[name])


@pytest.mark.parametrize("name", PROTOS)
def test_an_oversized_request_is_refused_and_the_service_stays_up(channels, name):
    payload = bytes(2**29 + 1 if name == "learner" else 2**27)
    for method in methods(name):
        assert code(channels[name], method, payload, RIGHT) == Code.RESOURCE_EXHAUSTED
    assert serving(channels[name])


@pytest.mark.parametrize(
    "override",
    [
        "run.dir=/etc/surfrl",
        "run.dir=runs/../../x",
        "tasks.train=/etc/passwd",
        "tasks.reward=os:system",
    ],
)
def test_a_client_cannot_point_the_coordinator_at_other_files_or_code(override):
    request = coordinator_pb2.StartRunRequest(recipe="smoke", overrides=[override])
    with pytest.raises(InputError, match=override.partition("=")[0]):
        requested_config(request, load_config("smoke"))
