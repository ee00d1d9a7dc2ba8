"""A router and a batching model on Ray Serve's default settings."""

import time
from typing import Any

from benchmarks.peers import shared
from deployments.contract.options import ServerOptions
from serve_app.launch import cluster

cluster.set_switches(None)  # only what keeps Ray off the network

from ray import serve  # noqa: E402


@serve.deployment
class Model:
    def __init__(self) -> None:
        self._engine = shared.tensorflow_engine()

    @serve.batch
    async def __call__(self, images: list[bytes]) -> list[dict[str, Any]]:
        return shared.answer(self._engine, images)


@serve.deployment
class Router:
    def __init__(self, model: Any) -> None:
        self._model = model

    async def __call__(self, request: Any) -> Any:
        return await self._model.remote(await request.body())


with cluster.embedded(ServerOptions(models=".", gpus=0), None):
    serve.start(http_options={"host": "127.0.0.1", "port": shared.PORT})
    serve.run(Router.bind(Model.bind()))
    time.sleep(24 * 3600)
