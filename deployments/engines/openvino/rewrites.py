"""Changes to an OpenVINO graph that give the same answers with less work."""

from typing import Any

import numpy as np

from deployments.machine.libraries import openvino

ov = openvino()
ops = ov.opset13


def fold_pool_padding(model: Any) -> None:
    """After a ReLU no zero can win a max pool, so the pool may skip the border instead of copying it in."""
    for pool in (node for node in model.get_ordered_ops() if node.get_type_name() == "MaxPool"):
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
