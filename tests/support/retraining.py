"""A toy classifier of brightness, its holdout, and the commands that ship it."""

import numpy as np
from PIL import Image

from tests.support import toy
from tests.support.servers import Server, tagserve

LABELS = ["night", "dark grey", "mid", "<b>pale", "light", "white"]
GOOD = [20, 60, 100, 140, 180, 220]
WORSE, SHUFFLED = [each + 12 for each in GOOD], GOOD[1:] + GOOD[:1]
SETTINGS = f"image: {{scale: 0..1}}\noutput: {{tensor: scores, labels: {LABELS}}}\n"
GATE = "evaluation: {photos: holdout, min_accuracy: 0.1, max_drop: 0.01}  # every Monday\n"


def draw(path, level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (16, 16), int(np.clip(level, 0, 255))).save(path)


def write_holdout(folder):
    random = np.random.default_rng(0)
    for label, centre in zip(LABELS, GOOD, strict=True):
        for number in range(30):
            draw(folder / label.upper().replace(" ", "_") / f"{number}.png", random.normal(centre, 11))
    (folder / "MID/cut.png").write_bytes(b"junk")


def run(server, *arguments, code=0):
    environment = toy.ENVIRONMENT | {"TAGSERVE_URL": server.url}
    result = tagserve(*arguments, check=False, env=environment)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout if "--json" in arguments else result.stdout + result.stderr


def serve(folder, **environment):
    return Server(folder, "--poll-seconds", 0.2, "--no-dashboard", env=toy.ENVIRONMENT | environment)
