"""Takes one row of a model's outputs, and turns it into a prediction."""

import numpy as np

from deployments.contract.manifest import Endpoint
from deployments.contract.request import Prediction
from deployments.contract.signature import Signature, Tensors
from deployments.images.resize import Frame
from deployments.outputs.boxes import read_boxes
from deployments.outputs.classes import read_classes
from deployments.outputs.png import read_image, read_mask
from deployments.outputs.text import read_text


def read_row(outputs: Tensors, endpoint: Endpoint, top_k: int, frame: Frame | None) -> Prediction:
    """`frame` is None when the model was not given pixels that we fitted."""
    readout = endpoint.readout
    match readout.kind:
        case "classes":
            return {"classes": read_classes(outputs[readout.tensor], readout, top_k)}
        case "text":
            return {"text": read_text(outputs[readout.tensor], readout)}
        case "boxes" if frame:
            return {"boxes": read_boxes(outputs, readout, frame)}
        case "mask":
            return {"mask": read_mask(outputs[readout.tensor], readout, frame)}
        case "image":
            bgr = endpoint.recipe is not None and endpoint.recipe.color == "bgr"
            return {"image": read_image(outputs[readout.tensor], readout, bgr)}
    return {"outputs": outputs}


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
