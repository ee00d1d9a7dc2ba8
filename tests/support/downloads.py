"""Small models in the formats that people download."""

import base64
import io
import json
import zipfile

import flatbuffers
import numpy as np
import onnx
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from onnx import helper, numpy_helper

from tests.support.images import pixels

KERNEL = np.random.default_rng(0).normal(size=(4, 3, 1, 1)).astype(np.float32)


def tflite(model, integers=None, low=0.0, high=1.0):
    """`integers` is the type of a quantized one, whose input runs from `low` to `high`."""
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if integers:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: (
            [np.float32(pixels(seed)[None] / 255 * (high - low) + low)] for seed in range(20)
        )
        if integers == tf.int16:
            sixteen = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
            converter.target_spec.supported_ops = [sixteen]
        converter.inference_input_type = converter.inference_output_type = integers
    return converter.convert()


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def with_metadata(data, metadata, labels):
    model = schema.ModelT.InitFromPackedBuf(data)
    model.buffers.append(schema.BufferT(np.frombuffer(metadata, np.uint8)))
    model.metadata = [schema.MetadataT("TFLITE_METADATA", len(model.buffers) - 1)]
    with zipfile.ZipFile(buffer := io.BytesIO(packed(model)), "a") as appended:
        appended.writestr("names_en.txt", labels)
    return buffer.getvalue()


def onnx_file(path, rows="batch", metadata=None, sides=(3, 16, 16), **options):
    """Gives `onnx_scores`."""
    nodes = [
        helper.make_node("Conv", ["pixels", "kernel"], ["planes"]),
        helper.make_node("GlobalAveragePool", ["planes"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["scores"]),
    ]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("pixels", [rows, *sides]), ("scores", [rows, 4]))
    ]
    graph = helper.make_graph(nodes, "net", *ends, [numpy_helper.from_array(KERNEL, "kernel")])
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8, model_version=1
    )
    helper.set_model_props(model, metadata or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return path


def onnx_scores(image):
    """Of [height, width, channels]."""
    powers = np.exp(KERNEL[..., 0, 0] @ image.mean(axis=(0, 1)))
    return powers / powers.sum()


def tfjs(folder, topology, weights, **more):
    """In two shards, whose seam falls within a weight."""
    folder.mkdir(parents=True, exist_ok=True)
    data = b"".join(array.tobytes() for _, array in weights)
    shards = {"group1-shard1of2.bin": data[:10], "group1-shard2of2": data[10:]}
    for name, part in shards.items():
        (folder / name).write_bytes(part)
    specs = [{"shape": array.shape, "dtype": array.dtype.name} | spec for spec, array in weights]
    manifest = [{"paths": list(shards), "weights": specs}]
    (folder / "model.json").write_text(
        json.dumps({"modelTopology": topology, "weightsManifest": manifest} | more)
    )
    return folder


def tfjs_layers(folder, model):
    weights = [
        ({"name": getattr(each, "path", each.name).removesuffix(":0")}, each.numpy())
        for each in model.weights
    ]
    config = json.loads(model.to_json())
    version = config.get("keras_version", "3.8.0")
    return tfjs(folder, {"keras_version": version, "model_config": config}, weights[::-1])


def tfjs_graph(folder):
    """A fused convolution with a bias and a PReLU, whose weights are stored in each of the three ways."""

    def node(name, op, *inputs, **attributes):
        return {"name": name, "op": op, "input": inputs, "attr": attributes}

    def texts(*words):
        return [base64.b64encode(each.encode()).decode() for each in words]

    number = {"type": "DT_FLOAT"}
    nodes = [
        node("image", "Placeholder", dtype=number, shape={"shape": {"dim": [{"size": side} for side in (-1, 16, 16, 3)]}}),
        *(node(name, "Const", dtype=number, value={"tensor": {"dtype": "DT_FLOAT"}}) for name in ("kernel", "bias", "alpha")),
        node(
            "out", "_FusedConv2D", "image", "kernel", "bias", "alpha", T=number, num_args={"i": "2"},
            strides={"list": {"i": [1] * 4}}, padding={"s": texts("VALID")[0]}, fused_ops={"list": {"s": texts("BiasAdd", "Prelu")}},
        ),
    ]  # fmt: skip
    weights = [
        ({"name": "kernel"}, KERNEL.transpose(2, 3, 1, 0).copy()),
        ({"name": "bias", "dtype": "float32", "quantization": {"dtype": "uint8", "min": -1, "scale": 0.5}}, np.uint8([0, 1, 2, 3])),
        ({"name": "alpha", "dtype": "float32", "quantization": {"dtype": "float16"}}, np.float16([0.25] * 4)),
    ]  # fmt: skip
    return tfjs(folder, {"node": nodes}, weights, signature={"outputs": {"out": {"name": "out:0"}}})
