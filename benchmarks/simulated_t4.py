"""How well real decoding, routing and batching feed a card. The card is simulated: it only sleeps."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks import harness, models, wrk
from benchmarks.sleeping_card import SECONDS

_CLIENTS = 128


def main() -> bool:
    arguments = harness.parser(__doc__, seconds=8).parse_args()
    photos = [file.read_bytes() for file in models.photos_for("resnet50", arguments.photos)]
    best = max(rows / seconds for rows, seconds in SECONDS.items())
    with tempfile.TemporaryDirectory() as scratch:
        model = models.copy("resnet50", Path(scratch, "m"))
        environment = os.environ | {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "TAGSERVE_PLUGINS": "benchmarks.sleeping_card",
        }
        with harness.running(
            harness.tagserve_run(model, "--model-name", "m", "--gpus", 1), environment
        ) as server:

            def rate() -> float:
                return wrk.load(server.url, ["/predict/m"], photos, _CLIENTS, arguments.seconds).rate

            title = f"Images per second on a simulated T4, whose best is {best:.0f}, {_CLIENTS} clients"
            served = harness.in_turns(arguments.rounds, title, {"tagserve": rate})["tagserve"]
    return harness.verdict("served / the simulated card's best", served / best, at_least=0.8)


if __name__ == "__main__":
    sys.exit(not main())
