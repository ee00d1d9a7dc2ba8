"""Turns one row of a model's outputs into a prediction."""

from deployments.contract.manifest import Endpoint
from deployments.contract.request import Prediction
from deployments.contract.signature import Tensors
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
