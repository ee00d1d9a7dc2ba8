"""What each optimization that `TAGSERVE_DISABLE` can turn off gives, end to end."""

import os
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import harness, models
from benchmarks.contestants import Contestant

_CLIENTS = 32
# Each on a model that it applies to.
_CASES = {
    "winograd": ("resnet18", ""),
    "compiled-resize": ("mobilenetv2", ""),
    "folded-graph": ("mobilenetv2", "engine: tensorflow"),
}


def main() -> bool:
    arguments = harness.parser(__doc__, seconds=2.5, rounds=5).parse_args()
    met = True
    for switch, (name, settings) in _CASES.items():
        photos, trials = [file.read_bytes() for file in models.photos_for(name, arguments.photos)], {}
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            model = models.copy(name, Path(scratch, "m"), settings)
            command = harness.tagserve_run(model, "--model-name", "m")
            for title, disabled in (("on", ""), ("off", switch)):
                server = stack.enter_context(
                    harness.running(command, os.environ | {"TAGSERVE_DISABLE": disabled})
                )
                contestant = Contestant(server, "/predict/m", photos)
                trials[title] = partial(contestant.trial, _CLIENTS, arguments.seconds)
                trials[title]()
            rate = harness.in_turns(arguments.rounds, f"{switch}, {name}, images per second", trials)
        met &= harness.verdict(f"{switch} on / off", rate["on"] / rate["off"], at_least=1.05)
    return met


if __name__ == "__main__":
    sys.exit(not main())
