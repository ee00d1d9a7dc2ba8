"""Converts the peers' model to a fixed shape, and quantises it if given a folder of photos."""

import sys
from pathlib import Path

from benchmarks.peers import shared
from deployments.machine import libraries


def main(calibration: str | None = None) -> None:
    ov, model, tf = libraries.openvino(), shared.keras_model(), libraries.tensorflow()
    module = tf.Module()
    module.weights = [each.value for each in model.weights]
    tf.saved_model.save(module, str(export := shared.FOLDER / "export"), shared.traced(model))
    converted = ov.convert_model(export, input=[[-1 if shared.IS_TINY else 1, *shared.SHAPE]])
    ov.save_model(converted, shared.FOLDER / "float32.xml", compress_to_fp16=False)
    if calibration:
        nncf = libraries.nncf()
        inputs = [shared.preprocess(file.read_bytes())[None] for file in sorted(Path(calibration).iterdir())]
        quantized = nncf.quantize(converted, nncf.Dataset(inputs), subset_size=len(inputs))
        ov.save_model(quantized, shared.FOLDER / "int8.xml", compress_to_fp16=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
