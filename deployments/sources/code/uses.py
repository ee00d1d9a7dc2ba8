"""Notes where the author's code hands images to a model, stores them, or prints the names of classes."""

import ast
import posixpath
import re
from dataclasses import dataclass, field

from deployments.contract.findings import Role
from deployments.sources.code.cells import Cell, Place
from deployments.sources.code.values import UNKNOWN, Call, Images, Name, Pixels, Value

_TRAINS = re.compile(r"\.(fit|fit_generator|train_on_batch)$")
_KERAS_ARGUMENTS = {"epochs", "nb_epoch", "steps_per_epoch", "batch_size", "validation_data", "callbacks"}
_ANSWERS = re.compile(r"\.(predict(_classes|_proba|_generator|_on_batch)?|setInput|set_tensor|run)$")
_NO_NETWORKS = ("sklearn.", "xgboost.", "PIL.", "ImageOps.")
_A_MODEL = re.compile(r"(?i)\w*(model|net|network|cnn|classifier|infer)[\d_]*")
_SAVES = re.compile(r"(numpy\.save|(pickle|joblib)\.dump)$")
_LOADS = re.compile(r"(numpy|pickle|joblib)\.load$")
_CLASSES = re.compile(r"\.(dataset\.(class_names|classes)|class_indices|class_to_idx|classes_)$")


@dataclass(frozen=True)
class Use:
    role: Role
    at: Place
    pixels: Pixels


@dataclass
class Uses:
    trains_by_hand: set[str]
    """The files that compute gradients themselves, so that to call a model there is to train it."""
    found: list[Use] = field(default_factory=list)
    printing: dict[Cell, None] = field(default_factory=dict)
    """The cells that print a dataset's classes."""
    scaled: dict[Place, Pixels] = field(default_factory=dict)
    read_as_bgr: dict[Place, None] = field(default_factory=dict)
    followed: set[Place] = field(default_factory=set)
    """The places whose pixels were followed to their use."""
    _stored: dict[str, Images] = field(default_factory=dict)

    def made(self, value: Value) -> Value:
        for pixels in value if isinstance(value, frozenset) else ():
            if pixels.are_images and abs(pixels.gain[0]) < 0.1:
                self.scaled[pixels.places["scale"]] = pixels
            if "read" in pixels.places and (pixels.color or "").startswith("bgr"):
                self.read_as_bgr[pixels.places["read"]] = None
        return value

    def shown(self, cell: Cell, value: Value) -> None:
        if isinstance(value, Name) and _CLASSES.search(value.dotted):
            self.printing[cell] = None

    def uses(self, call: Call) -> bool:
        """Notes the call if it is one of those that this class is for, and says whether it is."""
        name, node = call.name, call.at.node
        if name.startswith(_NO_NETWORKS):
            return False
        if name == "print":
            for each in call.arguments:
                self.shown(call.at.cell, each)
        elif _TRAINS.search(name):
            is_keras = call.named.keys() & _KERAS_ARGUMENTS or len(call.arguments) > 2
            self._note("training", call, call.first, even_unseen=bool(is_keras))
            self._follow(call.images(call.get(1, "y")))  # masks are scaled too
        elif answers := _ANSWERS.search(name):
            self._note(
                "application", call, call.get(1) if answers[1] in ("set_tensor", "run") else call.first
            )
        elif _SAVES.search(name):
            file, images = (call.get(0), call.get(1))[:: 1 if "numpy" in name else -1]
            self._note("other", call, images)
            if isinstance(file, str):
                self._stored[_stem(file)] = self._stored.get(_stem(file), frozenset()) | call.images(images)
        elif isinstance(node, ast.Call) and _is_a_model(name, node.func):
            self._note(
                "training" if call.at.cell.file in self.trains_by_hand else "application", call, call.first
            )
        else:
            return bool(_LOADS.search(name))
        return True

    def loaded(self, call: Call) -> Value:
        """Returns what a call reads from a file that the code has stored images in."""
        is_known = _LOADS.search(call.name) and isinstance(call.first, str)
        return self._stored.get(_stem(call.first), UNKNOWN) if is_known else UNKNOWN

    def _note(self, role: Role, call: Call, value: Value, even_unseen: bool = False) -> None:
        self._follow(images := call.images(value))
        if even_unseen or any(each.are_images or each.color for each in images):
            self.found += [Use(role, call.at, each) for each in images]

    def _follow(self, images: Images) -> None:
        self.followed.update(place for each in images for place in each.places.values())


def _is_a_model(name: str, callee: ast.expr) -> bool:
    """Whether what is called is an object, not a library's function, and is named like a model."""
    written = getattr(callee, "id", None) or getattr(callee, "attr", "")
    return name == "?.model" or bool(
        ("?" in name or "(" in name or "." not in name) and _A_MODEL.fullmatch(written)
    )


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path.replace("\\", "/")))[0]
