"""Pipelines of 20 crops a photo: against the same work with no server, and the same chain run by a client."""

import io
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import harness, limit, models, ocr
from deployments.contract.request import Item
from deployments.pipeline.regions import Region
from deployments.snapshots.cache import default_folder
from serve_app import Client, offline

_CLIENTS = 8
_CHAINS = {"numbers": ("ink", "digits"), "ocr": ("det", "rec")}
_RAPIDOCR = default_folder() / "benchmarks/rapidocr"


def _write_models(folder: Path) -> None:
    from serve_app.demo import build, numbers

    models.copy("digits", folder / "digits")
    for tag, write in (("ink", build.write_ink), ("numbers", build.write_numbers)):
        (folder / tag).mkdir()
        write(folder / tag)
    ocr.install_rapidocr(_RAPIDOCR)
    ocr.write_ocr(_RAPIDOCR, folder)
    numbers.draw_page(["31415", "92653", "58979", "32384"]).save(folder.parent / "numbers.jpg", quality=90)
    ocr.rendered_page()[0].save(folder.parent / "ocr.jpg", quality=90)


def _crops(pixels: np.ndarray, boxes: list[dict[str, Any]]) -> list[np.ndarray]:
    assert len(boxes) == 20
    return [Region.of(box, 0, (pixels.shape[1], pixels.shape[0])).cut(pixels) for box in boxes]


def _by_the_server(client: Client, tag: str, photo: bytes) -> None:
    assert len(client[tag].predict(photo).data["boxes"]) == 20


def _by_the_client(client: Client, tag: str, photo: bytes) -> None:
    finder, reader = _CHAINS[tag]
    boxes = client[finder].predict(photo).data["boxes"]
    answers = client[reader].predict_many(_crops(np.asarray(Image.open(io.BytesIO(photo))), boxes))
    assert not any(isinstance(each, Exception) for each in answers)


def _rate(ask: Callable[[], None], seconds: float) -> float:
    def keep_asking(_: int) -> int:
        count = 0
        while time.perf_counter() - start < seconds:
            ask()
            count += 1
        return count

    with ThreadPoolExecutor(_CLIENTS) as pool:
        start = time.perf_counter()
        return sum(pool.map(keep_asking, range(_CLIENTS))) / (time.perf_counter() - start)


def _work(who: str, tag: str, scratch: str) -> None:
    """In a process of its own, with no server."""
    photo = Path(scratch, f"{tag}.jpg").read_bytes()
    if who == "rapidocr":
        read = ocr.open_rapidocr(_RAPIDOCR, threads=1)
        limit.repeat(lambda: bool(read(photo)))
        return

    def load(source: Any) -> Callable[[list[Any]], list[Any]]:
        with offline.prepared(source) as snapshot:
            runner, name = offline.start_on_cpu(snapshot, source).runner, snapshot.manifest.default_signature
        return lambda images: runner.run([runner.decode(Item(name, each, 1, False, 1, 0)) for each in images])

    def answer() -> int:
        pixels = np.asarray(Image.open(io.BytesIO(photo)))
        return bool(read_crops(_crops(pixels, find([pixels])[0].predictions[0]["boxes"])))

    find, read_crops = (load(offline.scan(f"{scratch}/models")[each].versions[1]) for each in _CHAINS[tag])
    limit.repeat(answer)


def _measure(server: harness.Running, tag: str, scratch: str, rounds: int, seconds: float) -> bool:
    photo, cores = Path(scratch, f"{tag}.jpg").read_bytes(), sorted(os.sched_getaffinity(0))

    def served(chain: Callable[[Client, str, bytes], None]) -> float:
        with server.thawed():
            return _rate(partial(chain, client, tag, photo), seconds)

    with ExitStack() as stack:
        client = stack.enter_context(Client(server.url, retries=0))
        trials = {
            "the pipeline": partial(served, _by_the_server),
            "a client": partial(served, _by_the_client),
        }
        for who in ("no server", "rapidocr")[: 1 + (tag == "ocr")]:
            rate = stack.enter_context(limit.on_each_core([__spec__.name, "work", who, tag, scratch], cores))
            trials[who] = partial(rate, seconds)
        for warm_up in trials.values():
            warm_up()
        rates = harness.in_turns(rounds, f"{tag}, photos per second", trials)
    ours = rates["the pipeline"]
    if "rapidocr" in rates:
        print(f"the pipeline / rapidocr: {ours / rates['rapidocr']:.2f}")
    met = harness.verdict(
        "the pipeline / no server", ours / rates["no server"], at_least=0.8 if tag == "ocr" else 0.55
    )
    return met & harness.verdict("the pipeline / a client", ours / rates["a client"], at_least=1.5)


def main() -> bool:
    arguments = harness.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "models")).mkdir()
        _write_models(folder)
        with harness.running(harness.tagserve_run(folder)) as server:
            met = [_measure(server, tag, scratch, arguments.rounds, arguments.seconds) for tag in _CHAINS]
    return all(met)


if __name__ == "__main__":
    sys.exit(_work(*sys.argv[2:]) if sys.argv[1:2] == ["work"] else not main())
