"""mosec, with TensorFlow or, when the environment says so, OpenVINO."""

import json
import os
import sys
from typing import Any

from mosec import Server, Worker

from benchmarks.peers import shared


class Model(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._engine = shared.openvino_engine() if os.getenv("PEER_OPENVINO") else shared.tensorflow_engine()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: list[bytes]) -> list[dict[str, Any]]:
        return shared.answer(self._engine, data)

    def serialize(self, data: Any) -> bytes:
        return json.dumps(data).encode()


if __name__ == "__main__":
    sys.argv += ["--address=127.0.0.1", f"--port={shared.PORT}", "--timeout=60000", "--log-level=error"]
    server = Server()
    batch = shared.MAX_BATCH // shared.WORKERS  # or one worker would take all that 32 clients send
    server.append_worker(Model, shared.WORKERS, batch, shared.WAIT_MS, timeout=60, route="/predict")
    server.run()
