"""Ten images in one call against a direct TensorFlow call, and the reading of a JSON tensor."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks import harness, models
from deployments.codecs.json_reader import read_object, to_array
from deployments.contract.limits import Limits
from serve_app import Client


def _median_ms(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> bool:
    arguments = harness.parser(__doc__, seconds=2).parse_args()
    folder = models.folder_of("resnet18")
    os.environ["PEER_MODEL"] = str(folder)
    from benchmarks.peers import shared

    jpegs = [file.read_bytes() for file in (models.photos_for("resnet18", arguments.photos) * 10)[:10]]
    tensor, direct = np.stack(list(map(shared.preprocess, jpegs))), shared.tensorflow_engine()
    timed = partial(_median_ms, seconds=arguments.seconds)
    with (
        harness.running(harness.tagserve_run(folder, "--model-name", "m")) as server,
        Client(server.url) as client,
    ):
        model = client["m"]
        np.testing.assert_allclose(model.predict_tensors(tensor)["output_0"], direct(tensor), atol=1e-4)
        server.freeze()

        def served(call: Callable[[], object]) -> float:
            with server.thawed():
                return timed(call)

        ms = harness.in_turns(
            arguments.rounds,
            "Milliseconds for ten images, ResNet-18",
            {
                "direct, a tensor": lambda: timed(lambda: direct(tensor)),
                "served, a tensor": lambda: served(lambda: model.predict_tensors(tensor)),
                "direct, JPEGs": lambda: timed(lambda: shared.answer(direct, jpegs)),
                "served, JPEGs": lambda: served(lambda: model.predict_many(jpegs)),
            },
        )
    met = True
    for kind in ("a tensor", "JPEGs"):
        ratio = ms[f"direct, {kind}"] / ms[f"served, {kind}"]
        met &= harness.verdict(f"served speed / direct, {kind}", ratio, at_least=0.9)

    body = json.dumps({"instances": tensor[:1].tolist()}).encode()
    readers = {
        "json and NumPy": lambda: np.array(json.loads(body)["instances"], np.float32),
        "tagserve": lambda: to_array(read_object(body, Limits())["instances"], tensor.dtype),
    }
    np.testing.assert_array_equal(readers["tagserve"](), tensor[:1])
    trials = {name: partial(timed, read) for name, read in readers.items()}
    ms = harness.in_turns(arguments.rounds, "Milliseconds to read a 224x224x3 tensor from JSON", trials)
    return met & harness.verdict("its speed / theirs", ms["json and NumPy"] / ms["tagserve"], at_least=5)


if __name__ == "__main__":
    sys.exit(not main())
