"""What files' names say about them, whatever is in them."""

import re
from collections.abc import Iterable
from pathlib import Path

_PYTORCH = "a PyTorch file, whose network lives in Python code. Export it with `torch.onnx.export`"
_PICKLE = "a pickle, which runs code when it is opened. Load it yourself, and save a Keras or ONNX file"
_OTHER_RUNTIME = (
    "made for a runtime that tagserve lacks. Serve the file that it was made from, or an ONNX export"
)
_OTHER_ARCHIVE = "packed in a way that tagserve can't read. Unpack it, or pack it as a zip or tar.gz"
_FOREIGN = {
    **dict.fromkeys((".pt", ".pth", ".safetensors", ".ckpt", "pytorch_model.bin"), _PYTORCH),
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".sav"), _PICKLE),
    **dict.fromkeys((".caffemodel", ".weights", ".mlmodel", ".pdmodel", ".engine", ".plan"), _OTHER_RUNTIME),
    **dict.fromkeys((".7z", ".rar", ".h5.gz", ".pb.gz", ".onnx.gz", ".tflite.gz"), _OTHER_ARCHIVE),
}
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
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
_STEM = re.compile(r"(.+?)(\.weights\.h5|\.tar\.\w+|\.data-\d+-of-\d+|\.ckpt(-\d+)?(\.[^.]+)?|\.[^.]+)?")
_KINDS = "a Keras file, SavedModel, frozen graph or checkpoint, or a TFLite, TF.js or ONNX model"


def stem_of(name: str) -> str:
    """Returns the part of a file's name that all the files of one model share."""
    match = _STEM.fullmatch(name)
    return match[1] if match else name


def is_meant_as_a_model(name: str, beside: Iterable[str]) -> bool:
    # The oldest checkpoints keep their weights in one file, named as the graph is.
    return name.endswith(_MODEL_SUFFIXES) or bool(_CHECKPOINT_PART.search(name)) or f"{name}.meta" in beside


def is_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVES)


def may_be_a_model(name: str) -> bool:
    """Whether a file may be a model or just data. Such a file counts only where there is no other model."""
    return is_archive(name) or name.endswith(tuple(_FOREIGN))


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
        if what := next((_FOREIGN[suffix] for suffix in _FOREIGN if name.endswith(suffix)), None):
            return f"By its name, {name} is {what}."
        if is_archive(name):
            return f"{name} is an archive within an archive. Unpack the outer one."
        if name.endswith(_MODEL_SUFFIXES):
            size = (folder / name).stat().st_size
            advice = "If it is one, it is damaged: copy it again. If not, convert it."
            return f"{name} ({size} bytes) is not {_KINDS}. {advice}"
    return f"There is no model here. Copy in {_KINDS}."
