"""Writes the replies of tagserve's own API, over HTTP and TCP alike."""

from typing import Any

import numpy as np

from deployments.codecs.json_writer import array_json, list_json, to_json
from deployments.contract.errors import TagserveError
from deployments.contract.request import PredictionOrError, Result


def write_result(result: Result) -> bytes:
    """Writes a result as JSON. If the request's only image failed, it raises that error."""
    if len(result.predictions) == 1 and isinstance(result.predictions[0], TagserveError):
        raise result.predictions[0]
    plain = list(map(_plain, result.predictions))
    return to_json(result.about | {"predictions": plain if len(plain) == 1 else list_json(plain)})


def _plain(prediction: PredictionOrError) -> dict[str, Any]:
    if isinstance(prediction, TagserveError):
        return prediction.to_dict()
    outputs = prediction.get("outputs")
    if not isinstance(outputs, dict):
        return prediction
    arrays = {name: array_json(each) for name, each in outputs.items() if isinstance(each, np.ndarray)}
    return prediction | {"outputs": outputs | arrays}
