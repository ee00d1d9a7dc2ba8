"""Exports with several signatures, renamed weights, or outputs that are no plain tensors."""

import json

import h5py
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert import schema_py_generated as schema

from tests.deployments.prepare.test_downloads import scores
from tests.deployments.prepare.test_readouts import colour
from tests.support import downloads, models
from tests.support.images import pixels, png
from tests.support.inprocess import Loaded, refusal


def with_signatures(folder, **functions):
    module, spec = tf.Module(), tf.TensorSpec([1, 16, 16, 3], name="image")
    traced = {
        name: tf.function(each, autograph=False).get_concrete_function(spec)
        for name, each in functions.items()
    }
    tf.saved_model.save(module, str(folder / ".saved"), traced)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / ".saved"))
    converter.allow_custom_ops = True
    (folder / "m.tflite").write_bytes(converter.convert())
    return folder / "m.tflite"


@pytest.mark.parametrize("select", [False, True])
def test_each_signature_of_a_tflite_file_is_served_under_its_name(tmp_path, select):
    path = with_signatures(
        tmp_path,
        features=lambda image: {"means": colour(image)},
        foreign=lambda image: {"y": tf.math.digamma(image)},
        serving_default=lambda image: {"chances": tf.nn.softmax(colour(image))},
    )
    loaded, means = Loaded(path, select), pixels(1).mean(axis=(0, 1)) / 255
    np.testing.assert_allclose(scores(loaded.predict(png(1))), tf.nn.softmax(means), atol=1e-5)
    np.testing.assert_allclose(loaded.raw(png(1), signature="features"), means, atol=1e-5)
    assert "'foreign' can't be served. It needs the operators Digamma" in loaded.said
    models.write(tmp_path / "m.yaml", "signature: foreign")
    assert "Or set `signature` to one of: features, serving_default" in refusal(path)


@pytest.mark.parametrize(("library", "suffix"), [(keras, ""), (tf_keras, "_1")], ids=["keras3", "suffix"])
def test_a_tfjs_model_that_was_converted_from_an_hdf5_file(tmp_path, library, suffix):
    layers = library.layers
    # With the suffix, the first layer's weights bear the second layer's name, and have its shapes.
    twins = [layers.Conv2D(3, 3, activation="tanh", name=name) for name in ("conv", "conv_1")]
    model = library.Sequential(
        [library.Input((16, 16, 3)), *twins, layers.Flatten(), layers.Dense(2, "softmax")]
    )
    with h5py.File(models.save(model, tmp_path / ".m.h5")) as file:
        topology = {
            "keras_version": file.attrs["keras_version"],
            "model_config": json.loads(file.attrs["model_config"]),
        }
        weights = [
            ({"name": name.removesuffix(":0").replace("/", f"{suffix}/")}, np.asarray(group[name]))
            for group in file["model_weights"].values()
            for name in group.attrs["weight_names"]
        ]
    loaded = Loaded(downloads.tfjs(tmp_path / "m", topology, weights[::-1]))
    np.testing.assert_allclose(scores(loaded.predict(png(1))), model(pixels(1)[None] / 255)[0], atol=1e-5)
    assert "is missing" in refusal(downloads.tfjs(tmp_path / "m", topology, weights[:-1]))


def test_a_tfjs_layer_that_an_inner_model_shares(tmp_path):
    image, shared = tf_keras.Input((16, 16, 3)), tf_keras.layers.Conv2D(3, 3, name="shared")
    model = tf_keras.Model(image, shared(tf_keras.Sequential([shared], name="inner")(image)))
    batch = np.float32([pixels(1)]) / 255
    answer = Loaded(downloads.tfjs_layers(tmp_path, model)).raw({"": batch})
    np.testing.assert_allclose(answer, model(batch), atol=1e-5)


def test_an_onnx_classifier_that_ends_in_a_label_and_a_map(tmp_path):
    model, helper = onnx.load(path := downloads.onnx_file(tmp_path / "m.onnx")), onnx.helper
    names, ml = list("dcba"), {"domain": "ai.onnx.ml"}
    model.graph.node.extend([
        helper.make_node("ArgMax", ["scores"], ["best"], axis=1),
        helper.make_node("LabelEncoder", ["best"], ["label"], keys_int64s=range(4), values_strings=names, **ml),
        helper.make_node("ZipMap", ["scores"], ["loss"], classlabels_strings=names, **ml),
    ])  # fmt: skip
    chances = helper.make_map_type_proto(onnx.TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("label", onnx.TensorProto.STRING, [None, 1]))
    model.graph.output.append(helper.make_value_info("loss", helper.make_sequence_type_proto(chances)))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    onnx.save(model, path)
    expected = downloads.onnx_scores(pixels(1) / 255)
    answer = {each["label"]: each["score"] for each in Loaded(path, select=True).predict(png(1))["classes"]}
    assert answer == pytest.approx(dict(zip(names, expected, strict=True)), abs=1e-5)
    models.write(tmp_path / "m.yaml", "graph: {outputs: [scores]}")
    np.testing.assert_allclose(Loaded(path).raw(png(1)), expected, atol=1e-5)
    models.write(tmp_path / "m.yaml", "graph: {outputs: [score]}")
    assert "no tensor 'score'" in refusal(path)


def test_a_ragged_output_is_padded_only_within_one_caller_s_request(tmp_path):
    def function(x):
        column = x[:, :, 0, 0]
        return {"bright": tf.ragged.boolean_mask(column, column > 0.5), "mean": colour(x)}

    loaded = Loaded(models.export(tmp_path, function, x=[None, 16, 16, 3]))
    batch = np.float32([pixels(1), pixels(3)]) / 255
    expected = function(tf.constant(batch))["bright"]
    assert len(expected[0]) != len(expected[1])
    for seed, row in zip((1, 3), expected, strict=True):
        np.testing.assert_allclose(loaded.raw(png(seed))["bright"], row, atol=1e-6)
    np.testing.assert_array_equal(loaded.raw({"x": batch})["bright"], expected.to_tensor(-1))
    assert not loaded.signature.batchable


def test_depthwise_weights_with_one_scale_for_all_channels(tmp_path):
    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [tf_keras.Input((16, 16, 3)), layers.Conv2D(128, 1), layers.DepthwiseConv2D(3)]
    )
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations, converter._experimental_disable_per_channel = [tf.lite.Optimize.DEFAULT], True
    (tmp_path / "m.tflite").write_bytes(data := converter.convert())
    tensors = schema.ModelT.InitFromPackedBuf(data).subgraphs[0].tensors
    assert [len(each.quantization.scale) for each in tensors if each.type == schema.TensorType.INT8] == [1]
    expected = model(pixels(1)[None] / 255)[0].numpy()
    np.testing.assert_allclose(Loaded(tmp_path).raw(png(1)), expected, atol=0.03 * expected.max())
