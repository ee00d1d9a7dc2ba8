"""What files' names say about them, whatever is in them."""

import re
from collections.abc import Iterable
from pathlib import Path

# A file with such a name is meant as a model, so it is reported when it turns out to be none.
_MODEL_SUFFIXES = (
    ".keras",
    ".h5",
    ".hdf5",
    ".pb",
    ".meta",
    ".tflite",
    ".onnx",
    ".pt",
    ".pth",
    ".safetensors",
)
_CHECKPOINT_PART = re.compile(r"\.(index|data-\d+-of-\d+)$")
_STEM = re.compile(r"(.+?)(\.weights\.h5|\.data-\d+-of-\d+|\.ckpt(-\d+)?(\.[^.]+)?|\.[^.]+)?")


def stem_of(name: str) -> str:
    """What the files of one model have in common."""
    match = _STEM.fullmatch(name)
    return match[1] if match else name


def is_meant_as_a_model(name: str, beside: Iterable[str]) -> bool:
    # The oldest checkpoints keep their weights in one file, named as the graph is.
    return name.endswith(_MODEL_SUFFIXES) or bool(_CHECKPOINT_PART.search(name)) or f"{name}.meta" in beside


def why_nothing_opens(folder: Path) -> str:
    names = sorted(path.name for path in folder.iterdir())
    if "variables" in names:
        return "This SavedModel's saved_model.pb is missing or damaged. Copy the whole folder."
    if any(_CHECKPOINT_PART.search(name) for name in names):
        return (
            "This checkpoint holds weights but no graph. Put its .meta file beside it, "
            "or restore it in the code that trained it and export a SavedModel."
        )
    for name in names:
        if name.endswith(_MODEL_SUFFIXES):
            size = (folder / name).stat().st_size
            return (
                f"{name} ({size} bytes) is not a Keras file, SavedModel, frozen graph or "
                "checkpoint. If it is one, it is damaged: copy it again. If not, convert it."
            )
    return "There is no model here. Copy in a Keras file, SavedModel, frozen graph or checkpoint."
