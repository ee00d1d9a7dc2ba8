"""BentoML."""

from pathlib import Path
from typing import Any

import bentoml

from benchmarks.peers import shared


@bentoml.service(workers=shared.WORKERS, logging={"access": {"enabled": False}}, metrics={"enabled": False})
class Model:
    def __init__(self) -> None:
        self._engine = shared.tensorflow_engine()

    @bentoml.api(batchable=True, max_batch_size=shared.MAX_BATCH // shared.WORKERS, max_latency_ms=60_000)
    def predict(self, images: list[Path]) -> list[dict[str, Any]]:
        return shared.answer(self._engine, [image.read_bytes() for image in images])
