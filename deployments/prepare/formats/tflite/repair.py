"""Mends a fault of some quantized TFLite files, for which LiteRT gives garbage with no error."""

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from deployments.contract.errors import LoadError


def repaired(model: Any) -> bytes | None:
    """Returns the file with a scale for each channel of its depthwise weights, or None if it has them.

    Given float inputs, LiteRT's kernel reads one scale for each channel, even if the file has only one.
    """
    weights = [
        graph.tensors[operator.inputs[1]]
        for graph in model.subgraphs
        for operator in graph.operators or ()
        if operator.builtinOptionsType == schema.BuiltinOptions.DepthwiseConv2DOptions
        and graph.tensors[operator.inputs[0]].type == schema.TensorType.FLOAT32
        and graph.tensors[operator.inputs[1]].type == schema.TensorType.INT8
    ]
    if not (faulty := [each for each in weights if len(each.quantization.scale) < each.shape[3]]):
        return None
    if any(buffer.size for buffer in model.buffers):  # these lie outside the part that can be rewritten
        raise LoadError("LiteRT misreads this model's depthwise weights. Quantize it again, per channel.")
    for tensor in faulty:
        steps = tensor.quantization
        steps.scale, steps.zeroPoint = (
            np.resize(each, tensor.shape[3]) for each in (steps.scale, steps.zeroPoint)
        )
        steps.quantizedDimension = 3
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
