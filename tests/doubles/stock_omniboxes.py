"""A stand-in for a stock Omniboxes cluster, with its faults.

It follows omniboxes/master/server.py and omniboxes/node/ of microsoft/webgym: only /probe and
/reset check a lease's uuid, and the other routes go by its port alone.
"""

import contextlib
import io
import json
import uuid

from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image


def region(tag, name, y):
    box = {"x": 10, "y": y, "width": 80, "height": 20}
    edges = {"left": 10, "right": 90, "top": y, "bottom": y + 20}
    return {
        "tag_name": tag,
        "role": tag,
        "aria_name": name,
        "v_scrollable": False,
        "rects": [box | edges],
    }


REGIONS = {
    "10": region("button", "Far below", 2000),
    "11": region("button", "Buy\n now", 40),
    "12": region("option", "Large", 80),
}


class Cluster:
    def __init__(self, key, size=2):
        self.key, self.url = key, ""
        self.holders = dict.fromkeys(map(str, range(9000, 9000 + size)))  # port: instance id
        self.commands = []  # those that act
        self.faults = {}  # route or command: what happens to its next calls

    def take(self):
        port = next((port for port, holder in self.holders.items() if holder is None), None)
        if port:
            self.holders[port] = f"{uuid.uuid4()}:{port}"
        return self.holders.get(port)

    def held(self):
        return [holder for holder in self.holders.values() if holder]

    async def handle(self, request):
        if request.headers.get("x-api-key") != self.key:
            return web.json_response({"detail": "Invalid API Key."}, status=401)
        name, lease = request.path[1:], request.query.get("instance_id")
        if name == "execute":
            body = await request.json()
            del body["node"], body["instance_id"]
            (name,) = body
            if not name.startswith("get_"):
                self.commands.append(body)
        match self.faults[name].pop(0) if self.faults.get(name) else None:
            case "hang up":
                request.transport.close()
                return web.Response()
            case "error text":
                return web.Response(body=b"Internal Server Error", content_type="image/png")
            case str(detail):
                message = f"Failed to execute command: {json.dumps({'detail': detail})}"
                return web.json_response({"status": "error", "message": message}, status=500)
        return self.answer(name, lease)

    def answer(self, name, lease):
        reply = {"status": "success"}
        match name:
            case "get":
                reply = {"instance_id": self.take(), "node": "node-1"}
                if not reply["instance_id"]:
                    return web.json_response({"detail": "No available nodes"}, status=503)
            case "probe" | "reset" if lease not in self.held():
                return web.json_response({"detail": "Invalid instance UUID"}, status=400)
            case "probe":
                reply = True
            case "reset":
                self.holders[lease.split(":")[1]] = None
            case "info":
                size, held = len(self.holders), self.held()
                node = {"url": "node-1", "hash": "node-1", "healthy": True, "instances": held}
                reply = {"nodes": [node | {"capacity": size, "available": size - len(held)}]}
            case "screenshot":
                Image.new("RGB", (1280, 768)).save(png := io.BytesIO(), "PNG")
                return web.Response(body=png.getvalue(), content_type="image/png")
            case "get_page_metadata":
                reply = {"title": "Shop", "url": "https://shop.example/"}
            case "get_interactive_rects":
                reply = REGIONS
            case "get_screenshot_info":
                reply = {
                    "visible_rects": ["1", "2"],
                    "rects_above": [],
                    "rects_below": ["10"],
                    "interactive_regions": REGIONS,
                    "id_mapping": {"1": "11", "2": "12", "10": "10"},
                }
        return web.json_response(reply)


@contextlib.asynccontextmanager
async def stock_cluster(key):
    cluster, app = Cluster(key), web.Application()
    app.router.add_route("*", "/{route}", cluster.handle)
    async with TestServer(app, host="127.0.0.1") as server:
        cluster.url = str(server.make_url("/"))
        yield cluster
