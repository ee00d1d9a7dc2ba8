"""The routes and reply fields of every release are still there."""

import base64
import json

from tests.support import models
from tests.support.images import png
from tests.support.servers import tagserve
from tests.support.surface import fields_of, released

GETS = """
    / /docs /openapi.json /healthz /readyz /metrics /monitoring/prometheus/metrics /models/shapes /models/none
    /v1/models/exported /v1/models/exported/versions/7 /v1/models/exported/labels/stable
    /v1/models/exported/metadata /v2 /v2/health/live /v2/health/ready /v2/models/shapes
    /v2/models/shapes/versions/1 /v2/models/shapes/ready /v2/models/shapes/config
    """
PREDICTIONS = ["shapes?preview=true", "shapes?raw=true", "old", "reader", models.MASK_TAG]


def observed(zoo):
    image = base64.b64encode(png(0)).decode()
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [image]}
    posts = {f"/predict/{each}": {"images": [image, "AAAA"]} for each in PREDICTIONS} | {
        "/v1/models/shapes:predict": {"instances": [{"b64": image}]},
        "/v1/models/shapes/versions/1:predict": {"inputs": [{"b64": image}]},
        "/v2/models/shapes/infer": {"id": "1", "inputs": [tensor]},
        "/v2/repository/index": {},
        "/v2/repository/models/shapes/load": {},
        "/v2/repository/models/shapes/unload": {},
    }
    replies = {f"GET {path}": zoo.http.get(path) for path in GETS.split()}
    replies |= {f"POST {path}": zoo.http.post(path, json=body) for path, body in posts.items()}
    for name, reply in replies.items():
        yield f"{name} answers {reply.status_code}"
        yield from (f"{name} has the header {key}" for key in reply.headers if name.startswith("POST"))
        if reply.headers.get("content-type") == "application/json" and "openapi" not in name:
            yield from fields_of(reply.json(), f"{name} ")
    yield from (f"GET /models .{key}" for key in zoo.http.get("/models").json())
    for command in ("inspect", "plan"):
        printed = tagserve(command, zoo.models / "shapes.keras", "--json").stdout
        yield from fields_of(json.loads(printed), f"tagserve {command} ")


def test_nothing_that_was_released_is_gone_or_changed(zoo):
    assert released("replies") - set(observed(zoo)) == set()
