"""Names a model by its contents. Users store the result, so later releases must give the same."""

import hashlib
import json
from pathlib import Path

from deployments.contract.manifest import Endpoint
from deployments.contract.settings import Settings
from deployments.snapshots.snapshot import file_digest

# What code beside a model, or `--scale`, can decide.
_HINTED = {
    "recipe": {"confidence", "scale", "mean", "std", "color", "invert", "resize", "crop_fraction", "filter"},
    "readout": {"activation", "labels", "alphabet"},
}


def digest_of_files(staged: Path, settings: Settings) -> str:
    whole = hashlib.sha256(settings.shaping_answers(exclude_defaults=True).encode())
    for path in sorted(filter(Path.is_file, [*staged.glob("model/**/*"), *staged.glob("extra/**/*")])):
        whole.update(bytes.fromhex(file_digest(path)))
    return whole.hexdigest()[:32]


def digest_as_served(of_files: str, endpoint: Endpoint) -> str:
    """Adds the outcome of the hints, and not the hints, so that one which changes nothing voids nothing."""
    outcome = json.dumps(endpoint.model_dump(mode="json", include=_HINTED), sort_keys=True)
    return hashlib.sha256(f"{of_files}{outcome}".encode()).hexdigest()[:32]
