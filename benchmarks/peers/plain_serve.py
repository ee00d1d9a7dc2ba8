"""A router and a batching model on Ray Serve's default settings: usage: MODEL PORT"""

import sys
import time
from typing import Any

from deployments.contract.options import ServerOptions
from serve_app import cluster


def main(path: str, port: int) -> None:
    cluster.set_switches(None)  # only what keeps Ray off the network
    import numpy as np
    from ray import serve

    from benchmarks.peers.shared import preprocess, reply

    @serve.deployment
    class Model:
        def __init__(self) -> None:
            import keras
            import tensorflow as tf

            model = keras.models.load_model(path)
            spec = tf.TensorSpec([None, 224, 224, 3])
            self._function = tf.function(lambda x: model(x, training=False)).get_concrete_function(spec)

        @serve.batch
        async def __call__(self, images: list[bytes]) -> list[dict[str, Any]]:
            scores = self._function(np.stack([preprocess(image) for image in images])).numpy()
            return [reply(row) for row in scores]

    @serve.deployment
    class Router:
        def __init__(self, model: Any) -> None:
            self._model = model

        async def __call__(self, request: Any) -> Any:
            return await self._model.remote(await request.body()) if request.method == "POST" else {}

    with cluster.embedded(ServerOptions(models=".", gpus=0), None):
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(Router.bind(Model.bind()))
        time.sleep(3600)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
