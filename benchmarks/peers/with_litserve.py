"""LitServe."""

from typing import Any

import litserve
import numpy as np
from fastapi import UploadFile

from benchmarks.peers import shared


class Model(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self._engine = shared.tensorflow_engine()

    def decode_request(self, request: Any) -> np.ndarray:
        upload: UploadFile = request["images"]
        return shared.preprocess(upload.file.read())

    def predict(self, batch: np.ndarray) -> np.ndarray:
        return self._engine(np.asarray(batch))

    def encode_response(self, scores: np.ndarray) -> dict[str, Any]:
        return shared.reply(scores)


# LitServe hands over a parsed form only to a `request` that has no annotation.
del Model.decode_request.__annotations__["request"]

if __name__ == "__main__":
    model = Model(max_batch_size=shared.MAX_BATCH // shared.WORKERS, batch_timeout=shared.WAIT_MS / 1000)
    server = litserve.LitServer(model, accelerator="cpu", workers_per_device=shared.WORKERS, timeout=60)
    server.run(
        "127.0.0.1",
        shared.PORT,
        num_api_servers=1,
        log_level="error",
        generate_client_file=False,
        timeout_keep_alive=120,
    )
