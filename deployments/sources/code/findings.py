"""Turns what the author's code does into findings."""

import ast
import math
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, get_args

from deployments.contract.findings import Finding, Role, Topic
from deployments.contract.settings import Filter
from deployments.images.scale import RANGES
from deployments.sources.code.cells import Cell, Place, read_cells
from deployments.sources.code.interpreter import GROWS, Interpreter
from deployments.sources.code.uses import Use, Uses
from deployments.sources.code.values import Pixels, TooIntricate

_MOST_CODE_IN_ALL = 2 * 2**20
_MOST_FINDINGS = 100
_ANY = Pixels()
_MODEL_FILE = re.compile(r"([\w-]{1,100})\.(?:h5|hdf5|keras|tflite|onnx)['\"]")
# Gradients alone may be for a heat map.
_BY_HAND = re.compile(
    r"(?i)apply_gradients|opt\w*\.(step|apply|minimize)\(|\.zero_grad\(\)(?s:.{0,2000}?)\.step\("
)
_PREPARING = ("transform", "transforms", "rescale", "preprocessing_function", "loader")
_STORES = re.compile(r"\b(np|numpy)\.save\(|\.dump\(")
_LOSS = re.compile(r"(?i).*(cross_?entropy|BCE|NLL_?Loss|MSELoss|MeanSquared|mean_squared).*|mse|mae")
_NAMES_CLASSES = re.compile(r"(?i)(class(es)?|labels?|categor(y|ies))(_?(names?|list|map|dict))?$")
_PRINTED = re.compile(r"[\[{]\s*u?['\"][^\[\]{}]*[\]}]")
_PRINTED_NAME = re.compile(r"""(?:'([^'\n]*)'|"([^"\n]*)")(?::\s*(?:np\.int64\()?(\d{1,6}))?""")
_NAMED_SCALES = {name: ((high - low) / 255, low) for name, (low, high) in RANGES.items() if name != "raw"}


Seen = tuple[Finding, Place | None]
"""A finding, and the code whose expression it still lacks."""


def find(files: Iterable[tuple[str, bytes]], model_names: Collection[str]) -> list[Finding]:
    """Returns what these files say of the model whose files have these stems, each thing once.

    A finding on `labels` may hold the `folder` of a dataset, whose subfolders are the names.
    """
    parsed, texts, size = {}, {}, 0
    for name, data in files:
        parsed[name] = read_cells(name, data)
        texts[name] = "\n".join(cell.text for cell in parsed[name])
        if (size := size + len(texts[name])) > _MOST_CODE_IN_ALL:
            return [unread(f"There is over {_MOST_CODE_IN_ALL // 2**20} MiB of code, so none is used.")]
    uses = Uses({name for name in parsed if _BY_HAND.search(texts[name])})
    # A file that stores arrays runs before the one that trains on them.
    ordered = dict(sorted(parsed.items(), key=lambda file: not _STORES.search(texts[file[0]])))
    first: dict[str, Seen] = {}
    with suppress(TooIntricate, RecursionError):
        Interpreter(ordered, uses).follow()
        for seen in _findings(uses, parsed, _for_other_models(uses, texts, model_names)):
            first.setdefault(seen[0].meaning, seen)
        # That nothing shows of a colour order or an activation matters only against code that shows one.
        heard = {"scale", "step", *(each.topic for each, _ in first.values() if each.settings)}
        if len(first) <= _MOST_FINDINGS:
            return [_placed(*each) for each in first.values() if each[0].topic in heard]
    return [unread("The code is too intricate to follow.")]


def _placed(finding: Finding, at: Place | None) -> Finding:
    if at is None:
        return finding
    place = {"file": at.cell.file, "cell": at.cell.number, "line": at.node.lineno}
    return finding.model_copy(update=place | {"expression": at.expression})


def unread(why: str) -> Finding:
    """Returns a finding that keeps any other from being used, since what was not read may contradict it."""
    return Finding(topic="scale", role="training", expression=why)


def _for_other_models(uses: Uses, texts: dict[str, str], model_names: Collection[str]) -> set[str]:
    """Returns the files that name only other models, provided that one which trains names this model."""
    named = {name: set(_MODEL_FILE.findall(text)) for name, text in texts.items()}
    own = {name for name in named if named[name] & set(model_names)}
    if any(each.role == "training" and each.at.cell.file in own for each in uses.found):
        return {name for name in named if named[name]} - own
    return set()


def _findings(uses: Uses, parsed: dict[str, list[Cell]], others: set[str]) -> Iterator[Seen]:
    own = [each for each in uses.found if each.at.cell.file not in others]
    # Scaling that seems to lead nowhere may be done in place, or by a path that was not followed.
    strays = {at.cell.file: at for at in uses.scaled if at not in uses.followed}
    in_place = next(
        (at for at in uses.scaled if at not in uses.followed and isinstance(at.node, ast.AugAssign)), None
    )
    for use in own:
        yield from _of_images(use)
        if (
            (at := strays.get(use.at.cell.file, in_place))
            and use.role == "training"
            and not use.pixels.is_scaled
        ):
            yield _finding("scale", "other", at, _scale(uses.scaled[at]), use.pixels)
    for at in (at for at in uses.read_as_bgr if at not in uses.followed and at.cell.file not in others):
        yield _finding("color", "other", at, {"color": "bgr"})
    training = {each.at.cell.file for each in own if each.role == "training"}
    for cell in (cell for name in parsed if name not in others for cell in parsed[name]):
        if cell in uses.printing and (names := _printed_names(cell.printed)):
            role: Role = "training" if cell.file in training else "other"
            yield (
                Finding(
                    topic="labels",
                    role=role,
                    settings={"labels": names},
                    file=cell.file,
                    cell=cell.number,
                    expression="its printed output",
                ),
                None,
            )
        for node in ast.walk(cell.tree):
            if isinstance(node, ast.Assign) and (names := _typed_names(node)):
                yield _finding("labels", "other", Place(cell, node.targets[0]), {"labels": names})
            elif cell.file in training and isinstance(node, ast.Call):
                yield from _of_loss(cell, node)
            elif cell.file in training and isinstance(node, ast.Attribute) and _changes_a_loader(node):
                yield _finding("step", "training", Place(cell, node), {})


def _changes_a_loader(node: ast.Attribute) -> bool:
    """Whether it sets or adds to the transforms of a dataset that was already made, which is not followed."""
    if node.attr in GROWS:
        return getattr(node.value, "attr", None) in _PREPARING
    return (
        node.attr in _PREPARING
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", "") != "self"
    )


def _finding(topic: Topic, role: Role, at: Place, settings: dict[str, Any], of: Pixels = _ANY) -> Seen:
    channels = {"gray": 1, "rgb": 3, "bgr": 3}.get(of.color or "")
    return Finding(topic=topic, role=role, settings=settings, size=of.size, channels=channels), at


def _of_images(use: Use) -> Iterator[Seen]:
    pixels, role, places = use.pixels, use.role, use.pixels.places
    read, scale = places.get("read", use.at), _scale(pixels)

    def finding(topic: Topic, settings: dict[str, Any], role: Role = role) -> Seen:
        return _finding(topic, role, places.get(topic, read), settings, pixels)

    # An application that converts nothing shows only which library it reads with.
    is_meant = pixels.color != "bgr?" and (
        role == "training" or (role == "application" and "color" in places)
    )
    color = (pixels.color or "").rstrip("?")
    if color in ("rgb", "bgr") and is_meant:
        yield finding("color", {"color": color})
    elif color != "gray":
        if color == "bgr":
            yield finding("color", {"color": color}, "other")
        if role == "training":
            yield finding("color", {})
    if role == "application" and scale and (abs(pixels.gain[0]) < 0.1 or not pixels.has_step):
        # An application may invert what its users draw, to make it look like the training images.
        yield finding("scale", {key: value for key, value in scale.items() if key != "invert"})
    if role != "training":
        return
    yield finding("scale", scale)
    if pixels.has_step:
        yield finding("step", {})
    elif pixels.is_decoded and abs(pixels.gain[0]) < 1 / 300:  # 16 bits, or cells that did not all run
        yield _finding("step", role, places["scale"], {}, pixels)
    if pixels.filter in get_args(Filter):
        fraction = pixels.crop_fraction
        crop = {"resize": "crop", "crop_fraction": round(fraction, 4)} if fraction else {}
        yield finding("resize", {"filter": pixels.filter} | crop)
    if pixels.dataset:
        folder = posixpath.join(posixpath.dirname(read.cell.file), pixels.dataset.replace("\\", "/"))
        yield finding("labels", {"folder": posixpath.normpath(folder)})


def _scale(pixels: Pixels) -> dict[str, Any]:
    """Returns the settings that scale as these pixels are scaled, or none if that is not known."""
    gain, offset, invert = pixels.gain, pixels.offset, pixels.gain[0] < 0
    pairs = [(-a, b + 255 * a) if invert else (a, b) for a, b in zip(gain, offset, strict=True)]
    is_sane = all(1e-9 < a < 1e3 and abs(b) < 1e6 for a, b in pairs)
    if not (is_sane and (pixels.is_decoded or all(1 / 300 < a < 1 / 50 for a, _ in pairs))):
        return {}
    inverted = {"invert": True} if invert else {}
    for name, named in _NAMED_SCALES.items():
        if all(math.isclose(*each, abs_tol=1e-7) for pair in pairs for each in zip(pair, named, strict=True)):
            return {"scale": name} | inverted
    name, top = ("0..1", 255) if pairs[0][0] < 0.1 else ("0..255", 1)
    pairs = pairs[:1] if len(set(pairs)) == 1 else pairs
    mean = [float(f"{-b / a / top + 0:.6g}") for a, b in pairs]
    return {"scale": name, "mean": mean, "std": [float(f"{1 / a / top:.6g}") for a, _ in pairs]} | inverted


def _of_loss(cell: Cell, call: ast.Call) -> Iterator[Seen]:
    """Yields the activation that a loss applies itself, or that it applies none."""
    named = {each.arg: each for each in call.keywords}
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if "loss" in named and isinstance(loss := named["loss"].value, ast.Constant) and loss.value:
        yield _finding("activation", "training", Place(cell, named["loss"]), {})
    elif _LOSS.fullmatch(name):
        is_stated = "from_logits" in named and getattr(named["from_logits"].value, "value", None) is True
        is_torch = re.search("CrossEntropyLoss|^cross_entropy|(?i:with_?logits|nll)", name)
        activation = "sigmoid" if re.search("(?i)binary|bce|sigmoid", name) else "softmax"
        yield _finding(
            "activation",
            "training",
            Place(cell, call),
            {"activation": activation} if is_stated or is_torch else {},
        )


def _printed_names(text: str) -> list[str]:
    """Returns the names in the only list, or map from names to numbers, that a cell has printed."""
    found = set()
    for printed in _PRINTED.findall(text):
        entries = [(a or b, number) for a, b, number in _PRINTED_NAME.findall(printed)]
        if printed[0] == "[":
            found.add(tuple(name for name, _ in entries))
        elif {number for _, number in entries} == set(map(str, range(len(entries)))):
            found.add(tuple(name for name, _ in sorted(entries, key=lambda entry: int(entry[1]))))
    return list(found.pop()) if len(found) == 1 else []


def _typed_names(node: ast.Assign) -> list[str]:
    target, value = node.targets[0], node.value
    if not (isinstance(target, ast.Name) and _NAMES_CLASSES.search(target.id)):
        return []
    parts: list[ast.expr] = value.elts if isinstance(value, ast.List | ast.Tuple) else []
    if isinstance(value, ast.Dict) and [getattr(key, "value", None) for key in value.keys] == [
        *range(len(value.keys))
    ]:
        parts = value.values
    names = [each.value for each in parts if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return names if len(names) == len(parts) > 1 else []
