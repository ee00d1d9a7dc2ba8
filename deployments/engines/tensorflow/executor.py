"""A graph that TensorFlow has loaded."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from deployments.contract.manifest import Endpoint, Manifest, Recipe
from deployments.contract.settings import Precision
from deployments.contract.signature import Signature, Tensors
from deployments.contract.tensors import (
    divisible_rows,
    in_parts,
    join_outputs,
)
from deployments.engines.base import Executor, core_use
from deployments.engines.tensorflow.session import Session, tf
from deployments.images.scale import AXES, gain_and_offset
from deployments.machine.devices import Device

_MOST_BYTES_TO_LOAD_TWICE = 256 * 2**20
_CACHE_BYTES_PER_CORE = 8 * 2**20
# A card's share holds only one batch, whichever form runs it.
_ON_THE_CARD = threading.Lock()
_NO_NUMBERS = np.zeros(0, np.float32)
_NO_PIXELS = np.zeros((0, 0, 0, 0), np.uint8)


class TensorFlowExecutor(Executor):
    """Runs a graph in TensorFlow. On a CPU a lone row gets every core, in the wide session. Under load
    each core runs rows of its own in the narrow one, which is faster.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, device: Device, xla: bool, precision: Precision
    ) -> None:
        self._endpoints = manifest.endpoints
        self._is_gpu = device.is_gpu
        self.tunes_each_shape = device.is_gpu or xla
        self._placeholders: dict[str, tuple[str, str]] = {}
        """The placeholders for numbers and for pixels, by an image input's name in the graph."""
        self._one_batch: AbstractContextManager[object] = _ON_THE_CARD if device.is_gpu else nullcontext()
        self._wide = self._narrow = Session(folder, session_config(device, xla, precision), self._add_scaling)
        self._pool = None if device.is_gpu or xla else ThreadPoolExecutor(max(2, device.cores), "tensorflow")
        self._cores = core_use(device.cores)
        # On a CPU, a batch that outgrows the cache is slower than its parts.
        self._rows_per_call = max(1, _CACHE_BYTES_PER_CORE // max(1, manifest.activation_bytes))
        if self._pool and device.cores > 1 and _affords_two_sessions(folder, manifest):
            self._narrow = Session(
                folder, _one_thread(session_config(device, xla, precision)), self._add_scaling
            )
        else:
            self._rows_per_call *= device.cores

    def takes_pixels(self, signature: str) -> bool:
        return self._can_scale(self._endpoints[signature])

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        spec = self._endpoints[signature].signature
        rows = divisible_rows(inputs, spec)
        parts = in_parts(inputs, self._rows_per_call) if self._pool and rows else [inputs]
        with self._cores.computing(len(parts)) as quiet:
            call = partial(self._call, self._wide if quiet else self._narrow, spec, pixels)
            if self._pool and len(parts) > 1:
                return join_outputs(parts, list(self._pool.map(call, parts)), spec)
            return call(inputs)

    def peak_bytes(self) -> int | None:
        if not self._is_gpu:
            return None
        peak = int(tf.config.experimental.get_memory_info("GPU:0")["peak"])
        tf.config.experimental.reset_memory_stats("GPU:0")
        return peak

    def exercise(self, run: Callable[[int], None], max_rows: int) -> None:
        super().exercise(run, max_rows)
        if self._narrow is not self._wide:
            with self._cores.computing(self._cores.cores):
                run(1)

    def _call(self, session: Session, spec: Signature, pixels: bool, inputs: Tensors) -> Tensors:
        feeds: Tensors = {}
        for name, array in inputs.items():
            target = spec.inputs[name].graph_name
            if target in self._placeholders:
                both = (_NO_NUMBERS, array) if pixels else (array, _NO_PIXELS)
                feeds |= dict(zip(self._placeholders[target], both, strict=True))
            else:
                feeds[target] = array
        with self._one_batch:
            return session.outputs(spec, feeds)

    def _add_scaling(self) -> dict[str, Any]:
        """Puts scaling in front of image inputs, so that a quarter of the bytes reach a card."""
        rewired: dict[str, Any] = {}
        for endpoint in filter(self._can_scale, self._endpoints.values()):
            assert endpoint.recipe
            target = endpoint.signature.inputs[endpoint.recipe.input].graph_name
            if target not in rewired:
                rewired[target], self._placeholders[target] = _either_input(endpoint.recipe)
        return rewired

    def _can_scale(self, endpoint: Endpoint) -> bool:
        recipe = endpoint.recipe
        if not (recipe and recipe.feed == "pixels" and recipe.batch_axis):
            return False
        target = endpoint.signature.inputs[recipe.input].graph_name
        signatures = [each.signature for each in self._endpoints.values()]
        # Rewiring would cut off a signature that reaches this tensor from an earlier input.
        derived = not endpoint.signature.inputs[recipe.input].is_placeholder
        echoed = any(spec.graph_name == target for each in signatures for spec in each.outputs.values())
        return recipe.dtype == "float32" and not derived and not echoed


def _affords_two_sessions(folder: Path, manifest: Manifest) -> bool:
    """Whether two sessions fit. Each keeps one copy of variables, but many of a frozen graph's weights."""
    has_variables = (folder / "variables").exists()
    return has_variables and manifest.weight_bytes <= _MOST_BYTES_TO_LOAD_TWICE and not manifest.stateful


def _one_thread(config: Any) -> Any:
    """Makes a session run each call on the caller's own thread."""
    config.intra_op_parallelism_threads, config.inter_op_parallelism_threads = 1, -1
    return config


def _either_input(recipe: Recipe) -> tuple[Any, tuple[str, str]]:
    """Builds an input that takes numbers or pixels, and returns it with its placeholders' names.

    Both are always fed, one of them empty, because the optimiser can't cope with a feed mid-graph.
    """
    with tf.name_scope("tagserve_input"):
        numbers = tf.compat.v1.placeholder(tf.float32)
        pixels = tf.compat.v1.placeholder(tf.uint8, [None] * 4)
        either = tf.cond(tf.size(pixels) > 0, lambda: _scale(pixels, recipe), lambda: numbers)
    return either, (numbers.name, pixels.name)


def _scale(pixels: Any, recipe: Recipe) -> Any:
    """Scales pixels in the graph, as `images.scale.to_input` does outside it."""
    gain, offset = gain_and_offset(recipe)
    values = tf.cast(pixels, tf.float32)
    if recipe.color == "bgr":
        values = tf.reverse(values, [3])
    # Whole lines at a time: a CPU is several times slower when it broadcasts over three channels.
    shape = tf.shape(values)
    lines = tf.reshape(values, [-1, shape[2] * shape[3]])
    values = tf.reshape(lines * tf.tile(gain, shape[2:3]) + tf.tile(offset, shape[2:3]), shape)
    if recipe.layout == "flat":
        return tf.reshape(values, [tf.shape(values)[0], -1])
    if not np.array_equal(AXES[recipe.layout], range(4)):
        values = tf.transpose(values, AXES[recipe.layout])
    return values if recipe.channel_axis else tf.squeeze(values, 1 if recipe.layout == "chw" else 3)


def session_config(device: Device, xla: bool = False, precision: Precision = "full") -> Any:
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=device.cores,
        inter_op_parallelism_threads=min(device.cores, 2),
        device_count={"GPU": int(device.is_gpu)},
    )
    if device.memory_limit_mb:
        config.gpu_options.experimental.virtual_devices.add(memory_limit_mb=[device.memory_limit_mb])
        # Without this, a batch that does not fit would first wait ten seconds for memory to come free.
        config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
    if xla:
        config.graph_options.optimizer_options.global_jit_level = tf.compat.v1.OptimizerOptions.ON_1
        config.graph_options.optimizer_options.cpu_global_jit = True
    if precision == "reduced":
        rewrite = config.graph_options.rewrite_options
        option = "auto_mixed_precision" if device.is_gpu else "auto_mixed_precision_onednn_bfloat16"
        setattr(rewrite, option, rewrite.ON)
    return config
