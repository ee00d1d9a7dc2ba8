"""How well real decoding, routing and batching feed a card. The card is simulated: it only sleeps."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import harness, models, wrk
from tests.support import toy
from tests.support.simulated_card import SECONDS, Cards

_CLIENTS = 128
_SETTINGS = "image: {scale: 0..1}\noutput: {activation: softmax}"


def main() -> bool:
    arguments = harness.parser(__doc__, seconds=8).parse_args()
    photos = [file.read_bytes() for file in models.photos_for("resnet50", arguments.photos)]
    best = max(rows / seconds for rows, seconds in SECONDS.items())
    with tempfile.TemporaryDirectory() as scratch:
        cards = Cards(Path(scratch, "cards"))
        for number in range(6):
            toy.write(Path(scratch, f"models/m{number}"), number, _SETTINGS, side=224, outputs=1000)
        command = harness.tagserve_run(Path(scratch, "models"))
        with harness.running(command, os.environ | cards.environment) as server:

            def measure(tags: int) -> tuple[float, float]:
                before, paths = len(cards.events("ran")), [f"/predict/m{number}" for number in range(tags)]
                load = wrk.load(server.url, paths, photos, _CLIENTS, arguments.seconds)
                busy = sum(each["seconds"] for each in cards.events("ran")[before:])
                return load.rate, 100 * busy * load.rate / load.requests

            met = True
            for tags in (1, 6):
                rates, busy = zip(*(measure(tags) for _ in range(arguments.rounds)), strict=True)
                print(f"\n{tags} ResNet-50s, {_CLIENTS} clients; the card's best is {best:.0f}")
                print(f"  images/s {harness.spread(rates)}, per cent busy {harness.spread(busy)}")
                met &= harness.verdict("the card is busy", statistics.median(busy) / 100, at_least=0.9)
                if tags == 1:
                    met &= harness.verdict(
                        "served / the card's best", statistics.median(rates) / best, at_least=0.8
                    )
    return met


if __name__ == "__main__":
    sys.exit(not main())
