"""Changes to an OpenVINO graph that give the same answers with less work."""

from typing import Any

import numpy as np

from deployments.model.libraries import openvino

ov = openvino()
ops = ov.opset13

# On a larger map the transforms cost what they save, and on a smaller one reading the larger weights does.
_SIDES = range(12, 33)
_LEAST_CHANNELS = 96
_TILE, _SPAN = 4, 6
_POINTS = (0, 1, -1, 0.5, -2)  # which round less than the usual 0, 1, -1, 2, -2


def fold_pool_padding(model: Any) -> None:
    """After a ReLU no zero can win a max pool, so the pool may skip the border instead of copying it in."""
    for pool in _of_type(model, "MaxPool"):
        pad, settings = pool.input_value(0).get_node(), pool.get_attributes()
        if pad.get_type_name() != "Pad" or pad.get_attributes()["pad_mode"] != "constant":
            continue
        source, *rest = (each.get_node() for each in pad.input_values())
        if source.get_type_name() != "Relu" or any(each.get_type_name() != "Constant" for each in rest):
            continue
        before, after, *fill = (each.data for each in rest)
        kernel, borders = settings["kernel"], np.array([before, after])
        if (
            np.any(fill)
            or borders[:, :2].any()
            or not ((borders[:, 2:] >= 0) & (borders[:, 2:] < kernel)).all()
            or settings["auto_pad"].startswith("same")
            or any(settings["pads_begin"] + settings["pads_end"])
            or settings["rounding_type"] != "floor"
            or set(settings.get("dilations", [1])) != {1}
            or any(indices.get_target_inputs() for indices in pool.outputs()[1:])
        ):
            continue
        folded = ops.max_pool(
            source, settings["strides"], [1] * len(kernel), *borders[:, 2:].tolist(), kernel
        )
        pool.output(0).replace(folded.output(0))


def use_winograd(model: Any) -> int:
    """Computes 3x3 convolutions of one image with a quarter of the multiplications, and counts them.

    This is Winograd's F(4x4, 3x3), which OpenVINO lacks on x86, written as matrix products.
    """
    chosen = list(filter(_suits_winograd, _of_type(model, "Convolution")))
    for convolution in chosen:
        convolution.output(0).replace(_winograd(convolution).output(0))
    return len(chosen)


def _of_type(model: Any, name: str) -> list[Any]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() == name]


def _suits_winograd(convolution: Any) -> bool:
    settings, (image, kernel) = convolution.get_attributes(), convolution.input_values()
    if kernel.get_node().get_type_name() != "Constant" or image.get_partial_shape().is_dynamic:
        return False
    rows, _, *sides = image.shape
    return (
        rows == 1
        and image.get_element_type() == ov.Type.f32
        and list(kernel.shape)[2:] == [3, 3]
        and settings["strides"] == settings["dilations"] == [1, 1]
        and list(convolution.output(0).shape)[2:] == sides
        and (settings["auto_pad"].startswith("same") or settings["pads_begin"] == [1, 1])
        and min(list(kernel.shape)[:2]) >= _LEAST_CHANNELS
        and all(side in _SIDES for side in sides)
    )


def _evaluation(terms: int) -> np.ndarray:
    """Evaluates a polynomial of this many terms at the points, and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _transforms(side: int) -> tuple[int, np.ndarray, np.ndarray]:
    """Along one side: the number of tiles, and the matrices into them, padding included, and back."""
    tiles = -(-side // _TILE)
    into, back = np.zeros((_SPAN, tiles, tiles * _TILE + 2)), np.zeros((tiles * _TILE, _SPAN, tiles))
    for tile, start in enumerate(range(0, side, _TILE)):
        into[:, tile, start : start + _SPAN] = np.linalg.inv(_evaluation(_SPAN)).T
        back[start : start + _TILE, :, tile] = _evaluation(_TILE).T
    return tiles, into[..., 1 : side + 1].reshape(-1, side), back[:side].reshape(side, -1)


def _winograd(convolution: Any) -> Any:
    image, kernel = convolution.input_value(0), convolution.input_value(1).get_node().data
    _, channels, height, width = image.shape
    filters = len(kernel)
    (down, rows_into, rows_back), (across, columns_into, columns_back) = map(_transforms, (height, width))
    weights = np.kron(_evaluation(3), _evaluation(3)) @ kernel.transpose(2, 3, 1, 0).reshape(9, -1)

    def shaped(x: Any, *shape: int) -> Any:
        return ops.reshape(x, np.array(shape), special_zero=False)

    def turned(x: Any, *axes: int) -> Any:
        return ops.transpose(x, np.array(axes))

    def product(*factors: Any) -> Any:
        left, right = (
            np.ascontiguousarray(x, np.float32) if isinstance(x, np.ndarray) else x for x in factors
        )
        return ops.matmul(left, right, transpose_a=False, transpose_b=False)

    x = product(rows_into, shaped(turned(image, 0, 2, 3, 1), height, -1))
    x = product(columns_into, shaped(x, -1, width, channels))
    x = turned(shaped(x, _SPAN, down, _SPAN, -1), 0, 2, 1, 3)
    x = product(shaped(x, _SPAN**2, -1, channels), weights.reshape(-1, channels, filters))
    x = turned(shaped(x, _SPAN, _SPAN, down, -1), 0, 2, 1, 3)
    x = product(columns_back, shaped(x, -1, _SPAN * across, filters))
    x = product(rows_back, shaped(x, _SPAN * down, -1))
    return turned(shaped(x, 1, height, width, filters), 0, 3, 1, 2)
