"""Takes one row of a model's outputs, and turns it into a prediction."""

from collections.abc import Iterable

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint
from deployments.contract.request import MOST_BEST, Best, Prediction
from deployments.contract.signature import Signature, Tensors
from deployments.images.resize import Frame
from deployments.outputs.boxes import read_boxes
from deployments.outputs.classes import activate, class_scores, read_classes
from deployments.outputs.lines import read_lines
from deployments.outputs.png import read_image, read_mask
from deployments.outputs.text import read_text


def read_row(outputs: Tensors, endpoint: Endpoint, top_k: int, frame: Frame | None) -> Prediction:
    """Turns one row of outputs into a prediction. `frame` is None unless we fitted the pixels."""
    try:
        fields = _fields(dequantized(outputs, endpoint.signature), endpoint, top_k, frame)
    except (ValueError, TypeError, IndexError) as error:
        message = f"The outputs can't be read as {endpoint.readout.kind} ({error})."
        raise TagserveError("model_error", f"{message} See them with raw=true.") from None
    return fields or {"outputs": outputs}


def classify_rows(outputs: Tensors, endpoint: Endpoint, top_k: int) -> list[Prediction]:
    """Reads all rows of a classifier's batch at once. Returns none if they need `read_row`, one by one."""
    readout, signature = endpoint.readout, endpoint.signature
    if readout.kind != "classes" or readout.classes or readout.tensor not in signature.row_outputs:
        return []
    try:
        values = dequantized(outputs, signature)[readout.tensor]
        scores = activate(values.reshape(len(values), -1), readout.activation)
        return [{"classes": each} for each in read_classes(scores, readout, top_k)]
    except (TagserveError, ValueError, TypeError):  # which must fail only the row that causes it
        return []


def _fields(outputs: Tensors, endpoint: Endpoint, top_k: int, frame: Frame | None) -> Prediction:
    readout, recipe = endpoint.readout, endpoint.recipe
    match readout.kind:
        case "classes":
            return {"classes": read_classes(class_scores(outputs, readout)[None], readout, top_k)[0]}
        case "text":
            return read_text(outputs[readout.tensor], readout)
        case "boxes" if frame and readout.layout == "db":
            return {"boxes": read_lines(outputs[readout.tensor], readout, frame)}
        case "boxes" if frame:
            return {"boxes": read_boxes(outputs, readout, frame)}
        case "mask":
            return {"mask": read_mask(outputs[readout.tensor], readout, frame)}
        case "image":
            bgr = recipe is not None and recipe.color == "bgr"
            rounded = frame if recipe and recipe.side_multiple > 1 and recipe.size == (None, None) else None
            return {"image": read_image(outputs[readout.tensor], readout, bgr, rounded)}
    return {}


def best_classes(
    predictions: list[Prediction], outputs: Tensors, endpoint: Endpoint, rows: int
) -> list[Best]:
    """Returns each row's best class, from raw outputs if need be. `rows` is 0 for outputs without rows."""
    if endpoint.readout.kind != "classes":
        return []
    if "classes" not in predictions[0]:
        try:
            each_row = (row_of(outputs, endpoint.signature, at) for at in range(min(rows, MOST_BEST)))
            predictions = [read_row(row, endpoint, 1, None) for row in each_row]
        except TagserveError:  # a raw answer is given whatever its scores are
            return []
    return leaders(predictions)


def leaders(predictions: list[Prediction]) -> list[Best]:
    ranked = [each["classes"] for each in predictions[:MOST_BEST]]
    return [(each[0]["label"], each[0]["score"]) if each else ("", 0) for each in ranked]


def has_no_numbers(outputs: Iterable[np.ndarray]) -> bool:
    """Whether every floating-point value in them is NaN or infinite."""
    floats = [each for each in outputs if each.dtype.kind == "f"]
    return bool(floats) and all(each.size and not np.isfinite(each).any() for each in floats)


def with_threshold(endpoint: Endpoint, threshold: float | None) -> Endpoint:
    if threshold is None:
        return endpoint
    return endpoint.model_copy(
        update={"readout": endpoint.readout.model_copy(update={"threshold": threshold})}
    )


def dequantized(outputs: Tensors, signature: Signature) -> Tensors:
    numbers = dict(outputs)
    for name, array in outputs.items():
        if quantization := signature.outputs[name].quantization:
            numbers[name] = (array.astype(np.float32) - quantization[1]) * np.float32(quantization[0])
    return numbers


def row_of(outputs: Tensors, signature: Signature, index: int) -> Tensors:
    row = {
        name: array[index, ...] if name in signature.row_outputs else array for name, array in outputs.items()
    }
    return unpadded(row, signature)


def unpadded(outputs: Tensors, signature: Signature) -> Tensors:
    """Drops padding that only other requests' rows needed, so that no answer depends on them."""
    trimmed = dict(outputs)
    for name, array in outputs.items():
        if signature.outputs[name].padded:
            used = np.flatnonzero((np.atleast_2d(array) != -1).any(axis=0))
            trimmed[name] = array[..., : used[-1] + 1 if used.size else 0]
    return trimmed
