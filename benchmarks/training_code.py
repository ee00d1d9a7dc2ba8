"""How the time to read training code grows, and how often public repositories get the right pixels."""

import json
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from deployments.contract.errors import LoadError
from deployments.contract.findings import agreed
from deployments.contract.manifest import Recipe
from deployments.images.scale import gain_and_offset
from deployments.prepare.scaling.options import applied
from serve_app import offline
from serve_app.calibration.run import calibrate

_USUAL_FILES, _ROUNDS = 8, 9
_SCRIPT = """
def load_{n}(paths, scaled=True):
    images = []
    for path in paths:
        image = cv2.resize(cv2.imread(path), (64, 64))
        images.append(image / 255 if scaled else image)
    return np.array(images)

x_{n}, rest, y, rest_y = train_test_split(load_{n}(paths), labels)
model.fit(x_{n}, y, epochs={n})
"""


def _reading_ratio(more_files: int, longer_files: int) -> float:
    """Times the scan of a usual folder, which has 8 files of 330 lines, against a larger one, in turns."""

    def written(folder: Path, count: int, length: int) -> Path:
        code = "import cv2, numpy as np" + "".join(_SCRIPT.format(n=n) for n in range(30 * length))
        folder.mkdir()
        (folder / "model.keras").touch()
        for at in range(_USUAL_FILES * count):
            (folder / f"{at}.py").write_text(code)
        return folder

    def seconds(folder: Path) -> float:
        start = time.process_time()
        assert agreed(offline.find_source(str(folder)).hints.findings, "scale")
        return time.process_time() - start

    with tempfile.TemporaryDirectory() as scratch:
        usual, large = (
            written(Path(scratch, "a"), 1, 1),
            written(Path(scratch, "b"), more_files, longer_files),
        )
        times = np.median([(seconds(usual), seconds(large)) for _ in range(_ROUNDS)], axis=0)
    print(f"A usual folder takes {times[0] * 1000:.0f} ms, and the larger one {times[1] * 1000:.0f} ms.")
    return float(times[1] / times[0])


def _is_right(recipe: Recipe, truth: dict[str, Any]) -> bool:
    if truth["multiply"] is None:
        return False
    gain, offset = gain_and_offset(recipe.model_copy(update={"quantization": None}))
    ends = (np.array([[0], [255]]) * truth["multiply"] - truth["subtract"]) / truth["divide"]
    is_scaled_so = np.abs([offset, offset + 255 * gain] - ends).max() <= 0.02 * np.ptp(ends)
    # A quantized input may take pixels as they are, whichever scale its levels stand for.
    takes_levels = recipe.quantization is not None and recipe.quantization[0] == 1
    return bool(is_scaled_so or takes_levels) and recipe.color == truth["color"]


def _outcome(repository: Path, with_code: bool) -> str:
    truth = json.loads((repository / "truth.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(repository / "repo" / truth["model"], scratch)
        for file in (repository / "repo").rglob("*") if with_code else ():
            if file.suffix in (".py", ".ipynb"):
                (copy := scratch / file.relative_to(repository / "repo")).parent.mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copy(file, copy)
        try:
            with offline.prepared(source := offline.find_source(scratch)) as snapshot:
                endpoint = snapshot.manifest.default
        except LoadError:
            return "does not load"
        if endpoint.recipe is None:
            return "takes no images"
        if not endpoint.candidates:
            return "right" if _is_right(endpoint.recipe, truth) else "WRONG"
        found = calibrate(source, repository / "repo", None, 0, iter)
    is_offered = any(_is_right(applied(each, found.recipe), truth) for each in found.left)
    if found.origin:
        return "asks, and calibrate --code settles it" if is_offered else "WRONG after calibrate"
    return "asks, and calibrate offers the truth" if is_offered else "asks, and calibrate lacks the truth"


def main() -> bool:
    parser = harness.parser(__doc__)
    parser.add_argument("--repositories", type=Path, help="Its folders each hold repo/ and truth.json.")
    folder, met = parser.parse_args().repositories, True
    for name, sizes in () if folder else (("files", (10, 1)), ("lines", (1, 10))):
        met &= harness.verdict(f"ten times the {name} / usual", _reading_ratio(*sizes), at_most=10)
    for with_code in (True, False) if folder else ():
        outcomes = {each.name: _outcome(each, with_code) for each in sorted(folder.iterdir())}
        print("\n".join(f"{name[:60]:62}{outcome}" for name, outcome in outcomes.items()))
        print(
            "With the code:" if with_code else "The file alone:", dict(counts := Counter(outcomes.values()))
        )
        met &= harness.verdict("wrong", sum(counts[each] for each in counts if "WRONG" in each), at_most=0)
        met &= not with_code or harness.verdict("right", counts["right"] / len(outcomes), at_least=2 / 3)
    return met


if __name__ == "__main__":
    raise SystemExit(not main())
