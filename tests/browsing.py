"""A browsers service with its store, and a plain client of it."""

import contextlib
import io
import os
import tempfile
import time
import uuid

import grpc
import psutil
from PIL import Image

from surfrl.rpc.status import error_of
from surfrl.v1 import browsers_pb2 as pb
from surfrl.v1.browsers_pb2_grpc import BrowsersServiceStub
from surfrl.v1.checkpoints_pb2 import GetBlobRequest
from surfrl.v1.checkpoints_pb2_grpc import CheckpointsServiceStub
from tests.processes import service

RUN = "browsing"


@contextlib.contextmanager
def store():
    with tempfile.TemporaryDirectory() as folder:  # noqa: SIM117
        with service("checkpoints", f"checkpoints.url={folder}") as running:
            yield running.address


@contextlib.contextmanager
def browsers(store_address, *overrides, key=None):
    env = os.environ | ({"CPU_CLUSTER_TOKEN": key} if key else {})
    with (
        service(
            "browsers", f"services.checkpoints={store_address}", *overrides, env=env
        ) as running,
        grpc.insecure_channel(running.address) as channel,
        grpc.insecure_channel(store_address) as store_channel,
    ):
        yield Node(running.process.pid, channel, store_channel)


class Node:
    def __init__(self, pid, channel, store_channel):
        self.process = psutil.Process(pid)
        self._stub, self._store = (
            BrowsersServiceStub(channel),
            CheckpointsServiceStub(store_channel),
        )

    def call(self, method, **fields):
        request = getattr(pb, f"{method}Request")
        if "request_id" in request.DESCRIPTOR.fields_by_name:
            fields.setdefault("request_id", uuid.uuid4().hex)
        try:
            return getattr(self._stub, method)(request(**fields), timeout=120)
        except grpc.RpcError as error:
            raise error_of(error.code(), error.details()) from None

    def open(self, website, **fields):
        return Episode(self, self.call("OpenLease", run=RUN, website=website, **fields))

    def picture(self, observation):
        blob = self._store.GetBlob(GetBlobRequest(run=RUN, digest=observation.screenshot))
        return Image.open(io.BytesIO(blob.data)).convert("RGB")

    def leased(self):
        return self.call("GetCapacity").leased

    def chromium(self, kind=None):
        """Chromium's processes of one --type; by default, the main ones."""
        found = []
        for process in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                line = " ".join(process.cmdline())
                main = "--remote-debugging-pipe" in line and "--type=" not in line
                if f"--type={kind}" in line if kind else main:
                    found.append(process)
        return found


class Episode:
    def __init__(self, node, reply):
        self.node, self.lease = node, reply.lease
        self.seen, self.instruction = reply.observation, reply.instruction

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.node.call("CloseLease", lease=self.lease)

    @property
    def elements(self):
        return [(element.role, element.name) for element in self.seen.elements]

    def find(self, name):
        return next(element for element in self.seen.elements if element.name == name)

    def act(self, kind, name=None, **fields):
        if name is not None:
            fields["mark"] = self.find(name).mark
        action = pb.Action(kind=f"ACTION_KIND_{kind.upper()}", **fields)
        self.seen = self.node.call("PerformAction", lease=self.lease, action=action).observation
        return self.seen

    def click(self, name):
        return self.act("click", name)

    def read(self, *selectors):
        return self.node.call("ReadPage", lease=self.lease, selectors=selectors)


def middle(element):
    return pb.Point(x=element.x + element.width / 2, y=element.y + element.height / 2)


def eventually(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.1)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
