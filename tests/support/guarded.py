"""A server with keys, TLS and tight limits, and a model that misbehaves when an image tells it to."""

from contextlib import contextmanager

import numpy as np

from tests.support import models
from tests.support.certificates import self_signed
from tests.support.images import encoded
from tests.support.inprocess import prepare_all
from tests.support.servers import Server

KEY, ADMIN_KEY, ORIGIN = "k-3f9a7c51", "a-77d20be4", "https://app.example"
WAIT, RAISE, CRASH, END_BATCHING, TWO_ROWS = range(1, 6)

_HOOKS = f"""
import asyncio, gc, os, pathlib, time
import numpy as np

def preprocess(image):
    pixels = np.float32(image.resize((8, 8)))
    return np.stack([pixels, pixels]) if tuple(pixels[0, 0, ::2]) == ({TWO_ROWS}, 77) else pixels

def postprocess(outputs):
    order, mark, sign = (round(float(each)) for each in outputs["output_0"])
    if sign != 77:
        return "made up"
    folder = pathlib.Path(os.environ["GUARDED_FOLDER"])
    (folder / f"ran-{{order}}-{{mark}}").touch()
    while order == {WAIT} and (folder / "gate").exists():
        time.sleep(0.02)
    if order == {RAISE}:
        open("/secret/place/file")
    if order == {CRASH}:
        os._exit(1)
    if order == {END_BATCHING}:
        gc.unfreeze()
        for task in gc.get_objects():
            if type(task) is asyncio.Task and "_process_batches" in repr(task.get_coro()):
                task.get_loop().call_soon_threadsafe(task.cancel)
    return mark
"""


def telling(order, mark=0):
    """An image that tells `moody` what to do. Its answer is `mark`."""
    return encoded(np.full((8, 8, 3), (order, mark, 77), np.uint8))


@contextmanager
def guarded_server(folder, numbered):
    import keras

    numbered(1, folder / "models/m")
    image = keras.Input((8, 8, 3), name="image")
    settings = "module: hooks.py\nreplicas: {min: 2, max: 2}"
    models.save(
        keras.Model(image, keras.layers.GlobalAveragePooling2D()(image)),
        folder / "models/moody/model.keras",
        settings,
    )
    models.write(folder / "models/moody/hooks.py", _HOOKS)
    prepare_all(folder / "models")
    certificate, private = self_signed(folder)
    flags = {
        "api-key-file": models.write(folder / "keys", KEY),
        "tls-cert": certificate,
        "tls-key": private,
        "cors-origin": ORIGIN,
        "access-log": folder / "access.log",
        "max-queue-rows": 40,
        "max-body-mb": 1,
        "max-megapixels": 1,
        "header-timeout": 3,
        "idle-timeout": 6,
        "hang-seconds": 12,
    }
    arguments = [
        "--allow-model-control",
        "--no-dashboard",
        *(f"--{name}={value}" for name, value in flags.items()),
    ]
    environment = {"TAGSERVE_ADMIN_KEY": ADMIN_KEY, "GUARDED_FOLDER": str(folder)}
    with Server(folder / "models", *arguments, env=environment, key=KEY, certificate=certificate) as server:
        server.folder, server.certificate = folder, certificate
        yield server
