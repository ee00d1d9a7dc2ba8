"""Reads TensorFlow Serving's warm-up file, so that replicas can replay it without TensorFlow."""

from collections.abc import Iterator
from pathlib import Path

from deployments.contract import protos
from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.limits import Limits
from deployments.contract.manifest import Manifest
from deployments.contract.model_config import WARMUP_FILE
from deployments.contract.signature import Tensors
from deployments.contract.tensor_protos import feed_examples, read_examples, read_tensors
from deployments.contract.tensors import check_tensors
from deployments.engines.tensorflow.session import tf

_MOST_RECORDS = 1000
_LIMITS = Limits(body_bytes=2**31)


def read_warmup(model_folder: Path, manifest: Manifest) -> Iterator[tuple[str, Tensors]]:
    path = model_folder / WARMUP_FILE
    if not path.exists():
        return
    done = 0
    try:
        for record in tf.data.TFRecordDataset(str(path)).take(_MOST_RECORDS).as_numpy_iterator():
            yield from _requests(protos.parse(protos.tf_serving.PredictionLog, record), manifest)
            done += 1
    except (tf.errors.OpError, TagserveError) as error:
        cause = error if isinstance(error, TagserveError) else "It is damaged or cut short."
        message = f"{WARMUP_FILE}, record {done + 1}: {cause} Write the file again, or remove it."
        raise LoadError(message) from None
    path.unlink()


def _requests(log: protos.Message, manifest: Manifest) -> Iterator[tuple[str, Tensors]]:
    kind = log.WhichOneof("log_type")
    if kind is None:
        raise LoadError("It is no Predict, Classify, Regress or MultiInference request.")
    request = getattr(log, kind).request
    for task in request.tasks if kind == "multi_inference_log" else [request]:
        name = task.model_spec.signature_name or manifest.tf_serving_default
        if name not in manifest.endpoints:
            raise LoadError(f"The model has no signature {name!r}.")
        signature = manifest.endpoints[name].signature
        if kind == "predict_log":
            tensors = read_tensors(request.inputs, _LIMITS)
        else:
            tensors = feed_examples(read_examples(request.input), signature)
        yield name, check_tensors(tensors, signature)
