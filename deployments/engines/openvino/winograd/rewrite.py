"""Puts our convolutions in the place of OpenVINO's, in a graph whose shapes are fixed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from deployments.engines.openvino.winograd.convolution import Convolution
from deployments.engines.openvino.winograd.tiling import Tiling
from deployments.engines.openvino.winograd.vectors import Registers
from deployments.machine.libraries import openvino

ov = openvino()
ops = ov.opset13

_CHANNELS_LAST, _CHANNELS_FIRST = np.array([0, 2, 3, 1]), np.array([0, 3, 1, 2])


class _Node(ov.Op):  # type: ignore[name-defined,misc]
    """Our convolution as an OpenVINO op. It takes an image and perhaps a shortcut, channels last."""

    def __init__(self, inputs: list[Any], convolution: Callable[..., None], shape: list[int]) -> None:
        super().__init__(self)
        self._convolution, self._shape = convolution, shape
        self.set_arguments(inputs)
        self.constructor_validate_and_infer_types()

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, ov.Type.f32, ov.PartialShape(self._shape))

    def clone_with_new_inputs(self, inputs: list[Any]) -> "_Node":
        return _Node(inputs, self._convolution, self._shape)

    def visit_attributes(self, visitor: Any) -> bool:
        return False  # so that OpenVINO never takes two of them for the same

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: list[Any], inputs: list[Any]) -> bool:
        self._convolution(outputs[0].data, *(each.data for each in inputs))
        return True


def suits_winograd(model: Any) -> bool:
    return any(map(_tiling, model.get_ordered_ops()))


def use_winograd(model: Any) -> None:
    for node in model.get_ordered_ops():
        if tiling := _tiling(node):
            _replace(node, tiling)


def _tiling(node: Any) -> Tiling | None:
    """Returns a tiling if the node is a fixed 3x3 convolution of one float32 image, and would gain."""
    if node.get_type_name() != "Convolution" or not node.input_value(0).get_partial_shape().is_static:
        return None
    settings, (image, kernel) = node.get_attributes(), node.input_values()
    if kernel.get_node().get_type_name() != "Constant":
        return None
    (rows, channels, *sides), (filters, _, *window) = image.shape, kernel.shape
    suits = (
        (rows, window, settings["dilations"]) == (1, [3, 3], [1, 1])
        and image.get_element_type() == ov.Type.f32
        and settings["strides"] == [1, 1]
        and list(node.output(0).shape)[2:] == sides
        and (settings["auto_pad"].startswith("same") or settings["pads_begin"] == [1, 1])
    )
    if suits and (tiling := Tiling(sides[0], sides[1], channels, filters, Registers.here())).pays:
        return tiling
    return None


def _replace(node: Any, tiling: Tiling) -> None:
    """Replaces a convolution with ours, along with the bias, the shortcut and the ReLU that follow it."""
    inputs, (bias, end) = [node.input_value(0)], _with_bias(node)
    follower, other = _follower(end, "Add")
    if other and other.get_partial_shape() == end.get_partial_shape():
        inputs, end = [*inputs, other], follower
    relu, _ = _follower(end, "Relu")
    convolution = Convolution(tiling, node.input_value(1).get_node().data, bias, relu is not None)
    ours = _Node(list(map(_channels_last, inputs)), convolution, [1, tiling.height, tiling.width, len(bias)])
    (relu or end).replace(ops.transpose(ours, _CHANNELS_FIRST).output(0))


def _with_bias(node: Any) -> tuple[np.ndarray, Any]:
    """Returns a convolution's bias, and the value that has it added."""
    end, filters = node.output(0), node.output(0).shape[1]
    follower, other = _follower(end, "Add")
    if other and other.get_node().get_type_name() == "Constant" and list(other.shape) == [1, filters, 1, 1]:
        return other.get_node().data.ravel(), follower
    return np.zeros(filters, np.float32), end


def _follower(value: Any, kind: str) -> tuple[Any, Any]:
    """Returns the output and any other input of the value's only reader, if that is of this kind."""
    readers = list(value.get_target_inputs())
    if len(readers) != 1 or (node := readers[0].get_node()).get_type_name() != kind:
        return None, None
    others = (each for at, each in enumerate(node.input_values()) if at != readers[0].get_index())
    return node.output(0), next(others, None)


def _channels_last(value: Any) -> Any:
    return ops.transpose(value, _CHANNELS_LAST).output(0)
