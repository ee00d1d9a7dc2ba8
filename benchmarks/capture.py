"""What `capture` costs a busy server, and how quick review is with many images."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx

from benchmarks import harness, models, wrk

_CLIENTS = 32
# Each tag's `sample`, and the least part of the rate with no capture that it must keep.
_CASES = {"hundredth": (0.01, 0.97), "all": (1, 0.85)}
_DIFFERENT_IMAGES = 4000
_TIDY_SECONDS = 2  # so that one tag's turn does not pay for the one before
_MANY, _IN_A_REQUEST = 50_000, 500


def _different(photos: list[bytes], count: int) -> list[bytes]:
    """Each has new bytes after its end, or the store would hold only a few."""
    return [photos[at % len(photos)] + os.urandom(8) for at in range(count)]


def _serving(name: str, photos: list[bytes], scratch: Path, seconds: float, rounds: int) -> bool:
    def rate(tag: str) -> float:
        time.sleep(_TIDY_SECONDS)
        bodies = _different(photos, _DIFFERENT_IMAGES)
        return wrk.load(server.url, [f"/predict/{tag}"], bodies, _CLIENTS, seconds).rate

    models.copy(name, scratch / "models/unset")
    for tag, (sample, _) in _CASES.items():
        models.copy(name, scratch / "models" / tag, f"capture: {{to: {scratch}/kept, sample: {sample}}}")
    with harness.running(harness.tagserve_run(scratch / "models")) as server:
        trials = {tag: partial(rate, tag) for tag in ("unset", *_CASES)}
        for trial in trials.values():
            trial()
        rates = harness.in_turns(rounds, f"{name}, images a second", trials)
        metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
    print(*(line for line in metrics if line.startswith("tagserve_captured_images_total")), sep="\n")
    met = [
        harness.verdict(f"{tag} / unset", rates[tag] / rates["unset"], least)
        for tag, (_, least) in _CASES.items()
    ]
    return all(met)


def _review(scratch: Path, rounds: int) -> None:
    def ms(call: Callable[[], httpx.Response]) -> float:
        time.sleep(1)  # as a person would
        start = time.perf_counter()
        call().raise_for_status()
        return 1000 * (time.perf_counter() - start)

    def page(**filters: str) -> httpx.Response:
        return http.get("/captures/digits", params=filters)

    def label_a_page() -> float:
        ids = [each["id"] for each in page(state="unreviewed").json()["images"]]
        return ms(
            partial(http.post, "/captures/digits/labels", json={"labels": {id: {"label": "7"} for id in ids}})
        )

    models.copy("digits", scratch / "models/digits", f"capture: {{to: {scratch}/kept, sample: 1}}")
    photos, start = (
        [file.read_bytes() for file in models.photos_for("digits", None)],
        harness.tagserve_run(scratch / "models"),
    )
    with (
        harness.running(start) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=120) as http,
    ):
        (kept := scratch / "kept/digits/unlabelled").mkdir(parents=True)
        while len(os.listdir(kept)) < 2 * _MANY:
            form = wrk.as_form(_different(photos, _IN_A_REQUEST))
            http.post("/predict/digits", content=form, headers={"content-type": wrk.FORM}).raise_for_status()
    with (
        harness.running(start) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=120) as http,
    ):
        harness.wait_until(lambda: page().is_success)
        first = page().json()["images"][0]["id"]
        trials = {
            "a page": partial(ms, page),
            "a filtered page": partial(ms, partial(page, label="7", reason="sample", version="1")),
            "a thumbnail": partial(ms, partial(http.get, f"/captures/digits/{first}")),
            "labelling 60": label_a_page,
        }
        harness.in_turns(rounds, f"Review with {page().json()['total']:,} images, ms", trials)
        print(f"The Supervisor holds {server.workers('Supervisor')[0].memory_info().rss / 2**20:.0f} MB.")


def main() -> bool:
    parser = harness.parser(__doc__, seconds=4, rounds=9)
    parser.add_argument("--model", default="mobilenetv2")
    arguments = parser.parse_args()
    photos = [file.read_bytes() for file in models.photos_for(arguments.model, arguments.photos)]
    with tempfile.TemporaryDirectory() as scratch:
        met = _serving(arguments.model, photos, Path(scratch, "serving"), arguments.seconds, arguments.rounds)
        _review(Path(scratch, "review"), arguments.rounds)
    return met


if __name__ == "__main__":
    sys.exit(not main())
