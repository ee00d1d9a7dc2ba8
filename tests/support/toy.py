"""A format and engines that exist only here, for `TAGSERVE_PLUGINS`. They need no TensorFlow.

A toy model adds a number to the mean of its image, as `models.numbered` does. With `centres` it also scores
a class for each, by how near the image's brightness is.
"""

import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np

from deployments.contract.signature import Signature, TensorSpec
from deployments.engines.base import Engine, Executor
from deployments.prepare.formats.base import Converted, ModelFormat, OpenModel, only

ENVIRONMENT = {"TAGSERVE_PLUGINS": __name__, "PYTHONPATH": str(Path(__file__).parents[2])}
MAGIC = "toy model\n"


def write(folder, number, settings="", **more):
    folder.mkdir(parents=True, exist_ok=True)
    if settings:
        (folder / "model.yaml").write_text(settings)
    (folder / "weights").write_text(MAGIC + json.dumps({"number": number, **more}))
    return folder


def read(folder):
    return json.loads((folder / "weights").read_text().removeprefix(MAGIC))


class ToyModel(OpenModel, Executor):
    def __init__(self, number, side=16, outputs=1, centres=(), **others):
        self.hoard = None if side else np.ones(0)
        self.offsets = np.arange(outputs, dtype=np.float32) + np.float32(number)
        image = TensorSpec(dtype="float32", shape=(None, side, side, 3), graph_name="image")
        output = TensorSpec(dtype="float32", shape=(None, outputs), graph_name="output_0")
        self.centres, specs = np.float32(centres), {"output_0": output}
        if centres:
            specs["scores"] = TensorSpec(dtype="float32", shape=(None, len(centres)), graph_name="scores")
        self.signatures = {"serve": Signature(inputs={"image": image}, outputs=specs)}

    def run(self, signature, inputs, pixels=False):
        if self.hoard is not None and inputs["image"].size * 16 > len(self.hoard):
            self.hoard = np.ones(inputs["image"].size * 16, np.uint8)  # as engines keep their buffers
        means = inputs["image"].mean(axis=(1, 2, 3), dtype=np.float64) / (255 if pixels else 1)
        means = np.float32(means)[:, None]
        scores = {"scores": -abs(255 * means - self.centres) / 10} if self.centres.size else {}
        return {"output_0": means + self.offsets} | scores


class ToyFormat(ModelFormat):
    name = reference_engine = "toy"

    def recognises(self, head):
        return head.startswith(MAGIC.encode())

    def convert(self, files, settings, module, out):
        out.mkdir()
        shutil.move(only(files), out / "weights")
        with (out / "padding").open("wb") as padding:  # so that it counts as a model of that size
            padding.truncate(read(out).get("megabytes", 0) * 2**20)
        return Converted("Toy", None)

    def open(self, folder):
        return ToyModel(**read(folder))


class ToyEngine(Engine):
    name, title, process_bytes = "toy", "Toy", 250 * 2**20

    def runs(self, manifest, settings, on_gpu):
        return manifest.reference_engine == "toy" and not on_gpu

    def load(self, snapshot, device, candidate, folder):
        return ToyModel(**read(snapshot.model_folder))


class RivalEngine(ToyEngine):
    """Runs the models whose `rival` says how it is to behave."""

    name, title = "rival", "Rival"

    def build(self, snapshot, device, folder):
        fate = read(snapshot.model_folder).get("rival")
        if fate == "crashes":
            os.kill(os.getpid(), signal.SIGSEGV)
        (folder / "error").write_text(str(int(fate == "is wrong")))
        return super().build(snapshot, device, folder) if fate else []

    def load(self, snapshot, device, candidate, folder):
        model = ToyModel(read(snapshot.model_folder)["number"] + int((folder / "error").read_text()))
        if read(snapshot.model_folder)["rival"] == "takes only probes":
            run, calls = model.run, itertools.count()
            model.run = lambda name, inputs: run(name, inputs) if next(calls) < 4 else 1 / 0
        return model


FORMATS = [ToyFormat()]
ENGINES = [RivalEngine(), ToyEngine()]
