"""Asks a model's owner about what the evidence has left open."""

from collections.abc import Callable

from deployments.contract.errors import listing
from deployments.prepare.scaling.options import (
    CAFFE,
    MNIST,
    TORCH,
    RecipeCandidate,
    applied,
    are_alike,
    distinct,
)
from serve_app.calibration.outcome import Calibration

Ask = Callable[[str], bool | None]
"""Puts a question, and returns None for "I don't know"."""

_SCALES: list[tuple[RecipeCandidate, str]] = [
    (
        {"scale": "0..1"},
        "divide the pixels by 255, and do nothing more? `rescale=1./255` and `ToTensor()` do that.",
    ),
    (
        {"scale": "0..255"},
        "leave the pixels as they are, from 0 to 255? Say yes if only a layer of the model scales them.",
    ),
    (
        {"scale": "-1..1"},
        "scale the pixels to between -1 and 1? `x / 127.5 - 1` and MobileNet's `preprocess_input` do that.",
    ),
    (
        TORCH,
        "use ImageNet's mean, 0.485, 0.456 and 0.406? PyTorch code often does.",
    ),
    (CAFFE, "call the `preprocess_input` of VGG or ResNet50?"),
    (MNIST, "use MNIST's mean and deviation, 0.1307 and 0.3081?"),
]
_STEP = (
    "{step.place} also changes the pixels, with `{step.expression}`, which tagserve can't follow. "
    "Does that only scale the pixels or add variety in training, or will callers do it themselves?"
)
_BGR = "Did your training code read the photos with OpenCV (`cv2.imread`), and never convert them to RGB?"
_INVERTED = "Must your callers' pictures be inverted, with dark made light, to look like those in training?"


def ask_about_recipe(result: Calibration, ask: Ask) -> None:
    left = result.left
    steps = {each.place: each for each in result.findings if each.topic == "step"}
    if not all(ask(_STEP.format(step=each)) for each in steps.values()):
        return
    if not result.lacks_only_color:
        chosen = next(
            (each for each in distinct(left) if ask(f"Did your training code {_in_plain_words(each)}")), None
        )
        left = [each for each in left if chosen and are_alike(chosen, each)]
    for key, yes, question in (("color", "bgr", _BGR), ("invert", True, _INVERTED)):
        has_it = [getattr(applied(each, result.recipe), key) == yes for each in left]
        if len(set(has_it)) > 1:
            answer = ask(question)
            left = [each for each, has in zip(left, has_it, strict=True) if has == answer]
    if left:
        result.left, result.origin = left[:1], "your answers"


def ask_about_classes(result: Calibration, ask: Ask) -> None:
    """Proposes the lists of names in the code that are as long as the model's output."""
    count = result.unnamed_classes
    lists = {tuple(each.settings["labels"]): each for each in result.findings if each.topic == "labels"}
    for names in (names for names in lists if len(names) == count):
        if ask(
            f"{lists[names].place} lists {listing(names, 50)}. Are those the classes, in training's order?"
        ):
            result.output |= {"kind": "classes", "labels": list(names)}
            return
    if (
        count > 2
        and not result.output
        and ask(f"Does the model sort each photo into one of {count} classes?")
    ):
        result.output = {"kind": "classes"}


def _in_plain_words(candidate: RecipeCandidate) -> str:
    mean, std = candidate.get("mean", [0]), candidate.get("std", [1])
    first = "divide the pixels by 255," if candidate["scale"] == "0..1" else "take pixels of 0 to 255,"
    own = f"{first} then subtract {listing(mean)}, and then divide by {listing(std)}?"
    return next((words for usual, words in _SCALES if are_alike(usual, candidate)), own)
