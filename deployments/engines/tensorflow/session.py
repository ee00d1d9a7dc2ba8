"""A snapshot's graph: its file, and the session that runs it as TensorFlow Serving would.

A session opens every generation of SavedModel without Keras, and has less overhead per call
than a `tf.function`.
"""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.signature import Signature, Tensors
from deployments.engines.base import EngineBroken
from deployments.machine.libraries import first_line, tensorflow

tf = tensorflow()
tf.get_logger().setLevel(logging.ERROR)
from tensorflow.core.protobuf.config_pb2 import CallableOptions  # noqa: E402
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel  # noqa: E402

_CALLERS_FAULT = (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError)
# cuDNN, cuBLAS and copies to the card report these as internal, unknown or not-found errors.
_OUT_OF_MEMORY = re.compile(
    r"(?i)out.of.memory|STATUS_ALLOC_FAILED|ALLOCATION_FAILED"
    r"|Failed to allocate|Dst tensor is not initialized"
)
_DID_NOT_START = {
    "cuBLAS": re.compile(r"(?i)No BLAS |initialize BLAS|CUBLAS_STATUS_NOT_INITIALIZED"),
    "cuDNN": re.compile(r"No DNN |CUDNN_STATUS_(NOT_INITIALIZED|SUBLIBRARY)"),
}
# After these, CUDA fails every call of the process.
_FATAL = re.compile(
    r"CUDA_ERROR_(ILLEGAL_\w+|LAUNCH_(FAILED|TIMEOUT)|ECC_UNCORRECTABLE|MISALIGNED_ADDRESS)"
    r"|CUDA_ERROR_ASSERT|an illegal memory access|unspecified launch failure"
)


class Session:
    def __init__(self, folder: Path, config: Any = None, rewire: Callable[[], dict[str, Any]] = dict) -> None:
        """Loads the graph in `folder`. `rewire` builds tensors that replace the graph's own, by name."""
        config = config or tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        config.allow_soft_placement = True
        if not config.device_count["GPU"]:
            # A CPU may have no kernels for channels-first models.
            rewrite = config.graph_options.rewrite_options
            rewrite.cpu_layout_conversion, rewrite.min_graph_nodes = rewrite.NCHW_TO_NHWC, -1
        self.graph = tf.Graph()
        self._session = tf.compat.v1.Session(graph=self.graph, config=config)
        self._calls: dict[tuple[tuple[str, ...], tuple[str, ...]], Any] = {}
        try:
            with self.graph.as_default():
                rewired = rewire()
                tf.compat.v1.saved_model.load(
                    self._session, ["serve"], str(folder), input_map=rewired or None
                )
        except (ValueError, KeyError, RuntimeError, OSError, tf.errors.OpError) as error:
            cause = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
            raise LoadError(
                f"TensorFlow {tf.__version__} can't load the graph with its weights: "
                f"{first_line(cause)} If files are missing or cut short, copy them again."
            ) from error

    def run(self, signature: Signature, inputs: Tensors) -> Tensors:
        feeds = {signature.inputs[name].graph_name: array for name, array in inputs.items()}
        return self.outputs(signature, feeds)

    def outputs(self, signature: Signature, feeds: Tensors) -> Tensors:
        values = self.fetch([spec.graph_name for spec in signature.outputs.values()], feeds)
        return dict(zip(signature.outputs, values, strict=True))

    def fetch(self, names: Sequence[str], feeds: Tensors) -> list[np.ndarray]:
        """Computes any tensors of the graph, with feeds under their names in the graph."""
        key = tuple(feeds), tuple(dict.fromkeys(names))
        try:
            if key not in self._calls:
                # Unlike `Session.run`, this does not hold feeds to their declared shapes.
                options = CallableOptions(feed=key[0], fetch=key[1])
                self._calls[key] = self._session._make_callable_from_options(options)
            values = dict(zip(key[1], self._calls[key](*feeds.values()), strict=True))
        except tf.errors.OpError as error:
            raise _as_ours(error) from None
        except UnicodeDecodeError as error:  # TensorFlow's message quotes the bytes that it rejects
            cause = first_line(ValueError(error.object[: error.start].decode()))
            raise TagserveError("bad_tensor", f"The model failed: {cause}") from None
        return [_as_array(values[name]) for name in names]


def _as_ours(error: Any) -> Exception:
    # Such an error's text may quote what the caller sent, so nothing is read into it.
    if isinstance(error, _CALLERS_FAULT):
        return TagserveError("bad_tensor", f"The model failed: {first_line(error)}")
    if _FATAL.search(error.message):
        return EngineBroken(first_line(error))
    if isinstance(error, tf.errors.ResourceExhaustedError) or _OUT_OF_MEMORY.search(error.message):
        return MemoryError(first_line(error))
    if library := next((name for name, words in _DID_NOT_START.items() if words.search(error.message)), None):
        cause = "so the CUDA libraries are broken or the card is full. `tagserve doctor` tells which"
        return TagserveError("model_error", f"{library} did not start, {cause}.")
    return TagserveError("model_error", f"The model failed: {first_line(error)}")


def _as_array(value: Any) -> np.ndarray:
    return np.array(value, object) if isinstance(value, bytes) else np.asarray(value)


def parse(path: Path, message: Any, text: bool = False) -> Any:
    try:
        if text:
            return text_format.Parse(path.read_text("utf-8-sig"), message)
        message.ParseFromString(path.read_bytes())
    except (DecodeError, text_format.ParseError, UnicodeDecodeError):
        raise LoadError(f"{path.name} is damaged or cut short. Copy it again.") from None
    return message


def read_meta_graphs(path: Path, text: bool = False) -> Any:
    return parse(path, SavedModel(), text).meta_graphs


def read_meta_graph(folder: Path) -> Any:
    return read_meta_graphs(folder / "saved_model.pb")[0]


def write_meta_graph(meta_graph: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    meta_graph.meta_info_def.tags[:] = ["serve"]
    saved = SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
