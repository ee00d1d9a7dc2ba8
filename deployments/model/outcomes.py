"""What a replica may send back for an item, and what its examples expect of that."""

import json
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image as Pillow

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.manifest import Readout
from deployments.contract.request import Item, ItemResult, Outcome, Prediction, PredictionOrError
from deployments.outputs.original import original
from deployments.outputs.png import as_png

logger = logging.getLogger(__name__)


def as_outcome(error: Exception) -> TagserveError:
    """Turns any error that an item raised into that item's outcome, so that it fails no other."""
    if isinstance(error, TagserveError):
        return error
    if isinstance(error, MemoryError):
        message = "The model ran out of memory on this input alone."
        return TagserveError("too_large", f"{message} Send a smaller one, or raise its `gpu` share.")
    logger.error("The model failed on an item.", exc_info=error)
    message = f"The model failed on this input with {type(error).__name__}."
    return TagserveError("model_error", f"{message} The replica's log says why.")


def with_original(item: Item, outcome: Outcome, readout: Readout) -> Outcome:
    """Adds the original for `preview=all`. It decodes again, so keep it off the event loop and batches."""
    try:
        if isinstance(outcome, ItemResult) and not isinstance(item.payload, dict):
            outcome.predictions[0]["original"] = original(item.payload, outcome.predictions[0], readout)
    except Exception as error:
        return as_outcome(error)
    return outcome


def as_prediction(result: Any, function: str, allow_nan: bool = False) -> Prediction:
    """Turns a user function's result into plain JSON values, which any router can unpickle and send."""
    try:
        plain = json.loads(json.dumps(result, default=_plain, allow_nan=allow_nan))
    except (TypeError, ValueError, RecursionError):
        message = f"{function} must return what JSON can hold, NumPy arrays of it, or PIL images."
        raise TagserveError("model_error", f"{message} JSON has no NaN or infinity.") from None
    return plain if isinstance(plain, dict) and "error" not in plain else {"result": plain}


def _plain(value: Any) -> Any:
    return as_png(value) if isinstance(value, Pillow.Image) else np.asarray(value).tolist()


def check_example(file: str, expected: str, outcome: PredictionOrError) -> None:
    about = f"The example {file.rsplit('/')[-1]} should give {expected!r}"
    if isinstance(outcome, TagserveError):
        raise LoadError(f"{about}, but fails. {outcome}")
    if expected not in (answers := [str(each) for each in _answers(outcome) if each is not None]):
        got = repr(answers[0]) if answers else "no class, text or labelled box"
        raise LoadError(f"{about}, but gives {got}. Check the model, its labels and `image`.")


def _answers(prediction: Prediction) -> Iterator[Any]:
    """Yields a prediction's text and best class or box, with what later steps said of that box."""
    for best in (prediction.get("classes") or prediction.get("boxes") or [])[:1]:
        yield from _answers(best)
    yield from map(prediction.get, ("text", "label", "index", "result"))
    if isinstance(models := prediction.get("models"), dict):
        for each in models.values():
            yield from _answers(each)
