"""The router's protocols in this process, in front of a model that answers with its inputs."""

import asyncio
import socket
from types import SimpleNamespace

import numpy as np

from deployments.contract.manifest import Endpoint, Manifest, Recipe
from deployments.contract.options import ServerOptions
from deployments.contract.request import ItemResult
from deployments.contract.signature import Signature, TensorSpec
from deployments.contract.table import ModelEntry, Route, Table
from deployments.dispatch.dispatcher import Dispatcher
from deployments.monitoring.monitor import Monitor
from deployments.router.core import Core
from deployments.router.http.app import HttpApp
from deployments.router.listeners.tcp import Connection
from deployments.router.protocols.open_inference.grpc import OpenInferenceGrpc
from deployments.router.protocols.tf_serving.grpc import TfServingGrpc
from serve_app.launch.access import read_access

NUMBERS = [
    "bool",
    "float16",
    "float32",
    "float64",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]


def _route(dtype, name="x", others=(), width=1):
    specs = {name: TensorSpec(dtype=dtype, shape=None, graph_name="x:0")}
    specs |= dict.fromkeys(others, TensorSpec(dtype=dtype, shape=(None, width), graph_name="y:0"))
    recipe = Recipe(input=name, others=others) if dtype == "float32" else None
    endpoint = Endpoint(signature=Signature(inputs=specs, outputs=specs), recipe=recipe)
    manifest = Manifest(
        format="", saved_by=None, endpoints={"serving_default": endpoint}, default_signature="serving_default"
    )
    return ModelEntry({1: Route(f"{dtype}{others}{width}", "app", manifest, 32)}, {1: 1})


async def _send(app, items, backlog):
    def outputs(payload):
        return payload if isinstance(payload, dict) else {"x": np.float32([len(payload)])}

    return [
        ItemResult([{"outputs": outputs(item.payload) | (item.extra_inputs or {})}], 0, 0, 1)
        for item in items
    ]


class Echo:
    """Each tag is the name of a type. An image, sent to `float32`, is answered with its length."""

    def __init__(self, **options):
        self._loop = asyncio.new_event_loop()
        parsed = ServerOptions(models=".", **{"max_body_mb": 16} | options)
        self.calls = 0
        dispatcher = Dispatcher(parsed, self._send, lambda: None)
        self.core = Core(parsed, read_access(parsed), dispatcher, Monitor(), SimpleNamespace(captures=None))
        self._app = HttpApp(self.core)
        self.methods = TfServingGrpc(self.core).methods | OpenInferenceGrpc(self.core).methods
        routes = {name: _route(name) for name in NUMBERS} | {"string": _route("string", "x_bytes")}
        routes["aged"] = _route("float32", others=("age",))
        routes["listed"] = _route("float32", others=("age",), width=None)
        self._loop.call_soon(dispatcher.update, Table(1, routes))
        self.run(asyncio.sleep(0))

    def _send(self, *call):
        self.calls += 1
        return _send(*call)

    def run(self, work):
        return self._loop.run_until_complete(work)

    def post(self, path, body, client="127.0.0.1", **headers):
        """The status, headers and body of the reply."""
        incoming, sent = asyncio.Queue(), []
        incoming.put_nowait({"type": "http.request", "body": body})

        async def send(message):
            sent.append(message)

        pairs = [
            (name.replace("_", "-").encode(), str(value).encode("latin-1")) for name, value in headers.items()
        ]
        scope = {
            "type": "http",
            "method": "POST",
            "client": (client, 1),
            "raw_path": path.partition("?")[0].encode(),
            "query_string": path.partition("?")[2].encode(),
            "headers": pairs,
        }
        self.run(self._app(scope, incoming.get, send))
        return (
            sent[0]["status"],
            {name.decode(): value.decode() for name, value in sent[0]["headers"]},
            sent[1]["body"],
        )

    def frames(self, data):
        """All that a TCP caller gets back for these bytes."""

        async def exchange():
            ours, theirs = socket.socketpair()
            serving = asyncio.create_task(
                Connection(self.core, *await asyncio.open_connection(sock=theirs)).serve()
            )
            reader, writer = await asyncio.open_connection(sock=ours)
            writer.write(data)
            writer.write_eof()
            received = await reader.read()
            writer.close()
            await serving
            return received

        return self.run(exchange())
