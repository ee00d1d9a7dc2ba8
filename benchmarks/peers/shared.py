"""The work that every peer does, which is the same as tagserve's. The environment says for which model."""

import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from deployments.machine import libraries

FOLDER = Path(os.environ["PEER_MODEL"])
WORKERS = int(os.getenv("PEER_WORKERS", "1"))
THREADS = max(1, len(os.sched_getaffinity(0)) // WORKERS)
IS_TINY = FOLDER.name == "digits"
SHAPE = (28, 28, 1) if IS_TINY else (224, 224, 3)
# As in tagserve, but no worker may take more than its part of what the clients send.
MAX_BATCH = max(1, min(32, (64 if IS_TINY else 32) // WORKERS))
WAIT_MS = 1  # short, since a lone request pays it

Engine = Callable[[np.ndarray], np.ndarray]

# Whole lines, which NumPy broadcasts several times faster than three channels.
_MEAN = np.tile(np.float32([0.485, 0.456, 0.406]) * 255, (224, 1))
_STD = np.tile(np.float32([0.229, 0.224, 0.225]) * 255, (224, 1))


def preprocess(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data))
    ImageOps.exif_transpose(image, in_place=True)
    if IS_TINY:
        return 1 - np.asarray(image, np.float32)[..., None] / 255
    image = image if image.mode == "RGB" else image.convert("RGB")
    return (np.asarray(ImageOps.fit(image, SHAPE[:2], Image.Resampling.BICUBIC), np.float32) - _MEAN) / _STD


def reply(scores: np.ndarray) -> bytes:
    best = [{"index": int(index), "score": float(scores[index])} for index in np.argsort(-scores)[:5]]
    return json.dumps({"predictions": [{"classes": best}]}).encode()


def answer(engine: Engine, images: list[bytes]) -> list[bytes]:
    return [reply(row) for row in engine(np.stack([preprocess(image) for image in images]))]


def chosen_engine() -> Engine:
    name = os.environ["PEER_ENGINE"]
    return tensorflow_engine() if name == "TensorFlow" else _openvino_engine(FOLDER / f"{name}.xml")


def keras_model() -> Any:
    tf = libraries.tensorflow()  # with oneDNN wherever it is faster, as in tagserve
    import keras

    tf.config.threading.set_intra_op_parallelism_threads(THREADS)
    return keras.models.load_model(FOLDER / "model.keras")


def traced(model: Any) -> Any:
    import tensorflow as tf

    function = tf.function(lambda x: model(x, training=False))
    return function.get_concrete_function(tf.TensorSpec([None, *SHAPE]))


def tensorflow_engine() -> Engine:
    function = traced(keras_model())
    function(np.zeros((1, *SHAPE), np.float32))
    return lambda batch: function(batch).numpy()


def _openvino_engine(path: Path) -> Engine:
    """With a stream for each of this worker's cores."""
    ov = libraries.openvino()
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": THREADS,
        "ENABLE_CPU_PINNING": False,
    }
    if IS_TINY:  # too small to be worth a call for each image
        whole = ov.Core().compile_model(path, "CPU", options)
        return lambda batch: whole(batch)[0]
    compiled = ov.Core().compile_model(path, "CPU", options | {"NUM_STREAMS": THREADS})
    calls, rows = ov.AsyncInferQueue(compiled, THREADS), {}
    calls.set_callback(lambda call, at: rows.update({at: call.get_output_tensor().data[0].copy()}))

    def run(batch: np.ndarray) -> np.ndarray:
        for at in range(len(batch)):
            calls.start_async([batch[at : at + 1]], at, share_inputs=True)
        calls.wait_all()
        return np.stack([rows[at] for at in range(len(batch))])

    return run
