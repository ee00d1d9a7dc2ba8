"""Builds a pipeline's snapshot, which holds only its steps and the files that they name."""

import shutil
from pathlib import Path

from deployments.contract.errors import LoadError
from deployments.contract.manifest import Endpoint, Manifest, Recipe
from deployments.contract.settings import OF_THE_TAG, Settings
from deployments.contract.signature import Signature, TensorSpec
from deployments.prepare.digest import digest_of_files
from deployments.snapshots.snapshot import Snapshot

_READ = {"steps", "examples", "replicas", "batch", *OF_THE_TAG}
_CHANGE_ANSWERS = {"image", "output", "signature", "graph", "module", "lambdas"}


def build_pipeline(staged: Path, settings: Settings, folder: Path) -> Snapshot:
    """Builds a pipeline's snapshot, and uses up `staged`. Its readout is set later, from its models."""
    digest = digest_of_files(staged, settings)
    folder.mkdir()
    if (staged / "extra").exists():
        shutil.move(staged / "extra", folder / "extra")
    inputs, outputs = (
        {name: TensorSpec(dtype="string", shape=(None,), graph_name=name)} for name in ("image", "prediction")
    )
    signature = Signature(
        inputs=inputs, outputs=outputs, why_unbatched=None, rowwise=True, row_outputs=tuple(outputs)
    )
    recipe = Recipe(input="image", dtype="string", feed="steps", origin="its steps")
    unused = sorted(settings.model_dump(exclude_defaults=True, exclude=_READ))
    if needed := [key for key in unused if key in _CHANGE_ANSWERS]:
        raise LoadError(f"`{needed[0]}` can't be applied to a pipeline. Set it for one of its models.")
    manifest = Manifest(
        format="Pipeline",
        saved_by=None,
        endpoints={"serving_default": Endpoint(signature=signature, recipe=recipe)},
        default_signature="serving_default",
        digest=digest,
        warnings=tuple(
            f"`{key}` has no effect on a pipeline. Set it for one of its models." for key in unused
        ),
        steps=tuple(settings.steps),
    )
    (snapshot := Snapshot(folder)).write(manifest, settings, [], [])
    return snapshot
