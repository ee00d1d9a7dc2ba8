"""TensorFlow Serving's JSON: tensors in rows or in columns, and examples."""

from typing import Any

import numpy as np

from deployments.codecs.json_reader import LongList, as_list, holds_strings, is_b64, to_array
from deployments.codecs.json_writer import array_json, to_json
from deployments.contract.errors import TagserveError, listing
from deployments.contract.manifest import Endpoint
from deployments.contract.protos import Message
from deployments.contract.protos import tf_serving as messages
from deployments.contract.signature import Tensors
from deployments.router.protocols.tensors import decodes_for
from deployments.router.protocols.tf_serving.service import check_names

_STRINGS = np.dtype(object)


def read_inputs(body: dict[str, Any], endpoint: Endpoint) -> Tensors:
    if ("instances" in body) == ("inputs" in body):
        raise _malformed("The JSON needs either 'instances' or 'inputs', and not both.")
    columns = _from_rows(body["instances"]) if "instances" in body else body["inputs"]
    signature = endpoint.signature
    if not isinstance(columns, dict) or is_b64(columns):
        recipe = endpoint.recipe
        only_input = signature.only_input or (
            recipe.input if recipe and recipe.fillers and not recipe.others else None
        )
        if not only_input:
            takes = listing(signature.required or signature.inputs)
            raise _malformed(f"The signature takes {takes}. Send an object that names each.")
        columns = {only_input: columns}
    elif "inputs" in body:
        columns = {name: columns[name] for name in columns.keys() & signature.inputs.keys()} or columns
    check_names(set(columns), endpoint)

    def dtype(name: str) -> np.dtype[Any]:
        images = decodes_for(endpoint, name) and holds_strings(columns[name])
        return _STRINGS if images else signature.inputs[name].numpy_dtype

    return {name: to_array(value, dtype(name)) for name, value in columns.items()}


def write_outputs(outputs: Tensors, in_rows: bool) -> bytes:
    def written(name: str, array: np.ndarray) -> Any:
        return array_json(array, bare_nan=True, as_b64=name.endswith("_bytes"))

    if in_rows:
        counts = {array.shape[:1] for array in outputs.values()}
        if len(counts) != 1 or () in counts:
            shapes = listing(f"{name!r} {list(array.shape)}" for name, array in outputs.items())
            raise _malformed(
                f"The outputs have no common batch axis ({shapes}). Send 'inputs', not 'instances'."
            )
    if len(outputs) == 1:
        return to_json({"predictions" if in_rows else "outputs": written(*next(iter(outputs.items())))})
    if not in_rows:
        return to_json({"outputs": {name: written(name, array) for name, array in outputs.items()}})
    rows = range(counts.pop()[0])
    return to_json(
        {
            "predictions": [
                {name: written(name, array[row, ...]) for name, array in outputs.items()} for row in rows
            ]
        }
    )


def read_examples(body: dict[str, Any]) -> list[bytes]:
    examples = as_list(body.get("examples"), "'examples'")
    if not examples:
        raise _malformed("'examples' is empty. Send at least one.")
    context = _example(body.get("context", {}))
    return [context + _example(each) for each in examples]


def _from_rows(instances: Any) -> Any:
    if isinstance(instances, LongList):
        return instances
    if not isinstance(instances, list) or not instances:
        raise _malformed("'instances' must be a list with at least one item.")
    if not isinstance(instances[0], dict) or is_b64(instances[0]):
        return instances
    names = instances[0].keys()
    if not all(isinstance(row, dict) and row.keys() == names for row in instances):
        raise _malformed("Each item of 'instances' must be an object with the same names as the first.")
    return {name: [row[name] for row in instances] for name in names}


def _example(features: Any) -> bytes:
    if not isinstance(features, dict):
        raise _malformed("Each example, and the context, must be an object of features.")
    example = messages.Example(features={})
    for name, value in features.items():
        values = as_list(value, name) if isinstance(value, list | LongList) else [value]
        try:
            _write_feature(values, example.features.feature[name])
        except (ValueError, TypeError):
            raise _malformed(
                f"The feature {name[:200]!r} must hold only floats, only 64-bit integers or only strings."
            ) from None
    serialized: bytes = example.SerializeToString()
    return serialized


def _write_feature(values: list[Any], feature: Message) -> None:
    """Writes a feature with the type that its JSON has: 2.0 is a float, and 2 is not."""
    kinds = set(map(type, values))
    if not kinds:
        return
    if kinds == {float}:
        feature.float_list.value.extend(values)
    elif kinds <= {int, bool}:
        feature.int64_list.value.extend(map(int, values))
    elif kinds <= {str, dict}:
        feature.bytes_list.value.extend(to_array(values, _STRINGS))
    else:
        raise TypeError


def _malformed(message: str) -> TagserveError:
    return TagserveError("bad_request", message)
