"""Seeded tensors go through each codec and come back, written and read by other people's code."""

import base64
import gzip
import json
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2
from tensorflow_serving.apis import predict_pb2

from deployments.codecs import json_reader, json_writer
from deployments.contract import protos
from deployments.contract.errors import TagserveError
from deployments.contract.signature import Signature, TensorSpec
from deployments.contract.tensors import check_tensors
from deployments.router.listeners.grpc import Call
from tests.support.data import ROOT
from tests.support.echo import NUMBERS, Echo

DATATYPES = {name: name.upper().replace("FLOAT", "FP") for name in NUMBERS}


@pytest.fixture
def echo(monkeypatch):
    """With small pieces, so that small tensors are cut at every kind of place."""
    monkeypatch.setattr(json_reader, "_PIECE_CHARACTERS", 97)
    monkeypatch.setattr(json_writer, "_PIECE_ELEMENTS", 20)
    return Echo()


def tensors(dtype, count=40):
    """Every bit pattern is fair, so NaN, the infinities and each type's extremes all turn up."""
    chance = np.random.default_rng(NUMBERS.index(dtype))
    for _ in range(count):
        shape = chance.integers(1, 9, chance.integers(0, 5))
        raw = chance.bytes(int(shape.prod()) * np.dtype(dtype).itemsize)
        array = np.frombuffer(raw, "uint8") > 127 if dtype == "bool" else np.frombuffer(raw, dtype).copy()
        if array.dtype.kind == "f" and chance.random() < 0.5:
            array[chance.integers(len(array))] = chance.choice([np.nan, np.inf, -np.inf])
        yield array.reshape(shape)


def same(got, array):
    np.testing.assert_array_equal(np.array(got, array.dtype), array, strict=True)


def predict(echo, request):
    method = echo.methods["/tensorflow.serving.PredictionService/Predict"]
    reply = echo.run(method.answer(method.takes.FromString(request.SerializeToString()), Call(None, None, 0)))
    return predict_pb2.PredictResponse.FromString(reply.SerializeToString())


@pytest.mark.parametrize("dtype", NUMBERS)
def test_tensorflow_serving_json(echo, dtype):
    for number, array in enumerate(tensors(dtype)):
        forms = [("inputs", array.tolist()), ("inputs", {"x": array.tolist(), "ignored": [[1], []]})]
        forms += (
            [("instances", array.tolist()), ("instances", [{"x": row} for row in array.tolist()])]
            if array.ndim
            else []
        )
        for key, value in forms:
            status, _, body = echo.post(
                f"/v1/models/{dtype}:predict", json.dumps({key: value}, indent=number % 2 or None).encode()
            )
            assert status == 200, body
            same(json.loads(body)["outputs" if key == "inputs" else "predictions"], array)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_tensorflow_serving_messages(echo, dtype):
    for array in tensors(dtype):
        sent = tf.make_tensor_proto(array)
        for _ in ("as TensorFlow writes it", "in the typed field"):
            sent = predict(
                echo, predict_pb2.PredictRequest(model_spec={"name": dtype}, inputs={"x": sent})
            ).outputs["x"]
            assert not sent.tensor_content
            same(tf.make_ndarray(sent), array)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_open_inference_json_and_binary(echo, dtype):
    for array in tensors(dtype):
        tensor = {"name": "x", "datatype": DATATYPES[dtype], "shape": array.shape}
        for data in (array.tolist(), array.reshape(-1).tolist()):
            body = {"inputs": [tensor | {"data": data}], "parameters": {"binary_data_output": True}}
            _, headers, reply = echo.post(f"/v2/models/{dtype}/infer", json.dumps(body).encode())
            same(
                np.frombuffer(reply[int(headers["inference-header-content-length"]) :], dtype).reshape(
                    array.shape
                ),
                array,
            )
        head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": array.nbytes}}]}).encode()
        _, _, reply = echo.post(
            f"/v2/models/{dtype}/infer", head + array.tobytes(), inference_header_content_length=len(head)
        )
        (output,) = json.loads(reply)["outputs"]
        same(np.array(output["data"], dtype).reshape(output["shape"]), array)


def test_strings_keep_every_byte(echo):
    chance = np.random.default_rng(0)
    for count in range(1, 30):
        strings = [chance.bytes(chance.integers(9)) + b"\0" * (count % 2) for _ in range(count)]
        wrapped = [{"b64": base64.b64encode(each).decode()} for each in strings]
        assert json.loads(
            echo.post("/v1/models/string:predict", json.dumps({"instances": wrapped}).encode())[2]
        ) == {"predictions": wrapped}
        request = predict_pb2.PredictRequest(
            model_spec={"name": "string"}, inputs={"x_bytes": tf.make_tensor_proto(strings)}
        )
        assert list(predict(echo, request).outputs["x_bytes"].string_val) == strings
        data = b"".join(struct.pack("<I", len(each)) + each for each in strings)
        tensor = {
            "name": "x_bytes",
            "datatype": "BYTES",
            "shape": [count],
            "parameters": {"binary_data_size": len(data)},
        }
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        assert echo.post("/v2/models/string/infer", head + data, inference_header_content_length=len(head))[
            2
        ].endswith(b"}" + data)


@pytest.mark.parametrize("values", [[], [7], [1, 2], [1, 2, 3, 4, 5, 6]])
def test_too_few_or_too_many_typed_values_mean_what_they_do_to_tensorflow(echo, values):
    tensor = tf.make_tensor_proto(0, tf.int32, [2, 2])
    tensor.int_val[:] = values
    reply = predict(echo, predict_pb2.PredictRequest(model_spec={"name": "int32"}, inputs={"x": tensor}))
    same(
        tf.make_ndarray(reply.outputs["x"]), tf.io.parse_tensor(tensor.SerializeToString(), tf.int32).numpy()
    )


def test_a_list_that_is_ragged_anywhere_is_refused(echo):
    """Moving a value between lists keeps their total, which is all that a fast parser would check."""
    chance = np.random.default_rng(0)
    for _ in range(200):
        nested = chance.integers(0, 99, chance.integers(2, 9, 3)).tolist()
        lists = nested if chance.random() < 0.5 else [row for plane in nested for row in plane]
        giver, taker = chance.choice(len(lists), 2, replace=False)
        lists[taker].append(lists[giver].pop())
        status, _, body = echo.post("/v1/models/int32:predict", json.dumps({"instances": nested}).encode())
        assert status == 400 and b"rectangular" in body


@pytest.mark.parametrize("before", [0, 400], ids=["short", "long"])
@pytest.mark.parametrize(
    ("dtype", "value", "says"),
    [
        ("float32", "true", "not of expected type: float"),
        ("float32", "null", "not of expected type: float"),
        ("float32", '"1"', "not of expected type: float"),
        ("float32", "{}", "not of expected type: float"),
        ("float32", "01", "JSON Parse error"),
        ("float32", "", "JSON Parse error"),
        ("int32", "1.0", "not of expected type: int32"),
        ("uint8", "256", "does not fit"),
        ("uint64", "-1", "does not fit"),
        ("int64", "9" * 30, "does not fit"),
        ("bool", "true", "not of expected type: bool"),
    ],
)
def test_a_wrong_value_is_refused(echo, dtype, value, says, before):
    status, _, body = echo.post(
        f"/v1/models/{dtype}:predict", f'{{"inputs": [{"1, " * (before + 1)}{value}]}}'.encode()
    )
    assert status == 400 and says in json.loads(body)["error"]


def test_floats_are_written_short_and_overflow_is_infinite(echo):
    body = b'{"inputs": [0.2, 3, 1e39, 1e-60, -Infinity]} and whatever follows'
    assert echo.post("/v1/models/float32:predict", body)[2] == b'{"outputs":[0.2,3.0,Infinity,0.0,-Infinity]}'


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "large"), [("float32", 1e39), ("float16", 70_000)])
def test_overflow_in_a_binary_tensor_is_infinite_too_and_warns_nobody(dtype, large):
    spec = {"x": TensorSpec(dtype=dtype, shape=None, graph_name="x:0")}
    checked = check_tensors({"x": np.array([large, -large, 3])}, Signature(inputs=spec, outputs=spec))["x"]
    assert (checked.dtype, checked.tolist()) == (dtype, [np.inf, -np.inf, 3])


@pytest.mark.parametrize(
    ("option", "path", "body", "headers"),
    [
        ({"max_body_mb": 0.001}, "/predict/float32", bytes(2000), {}),
        ({"max_body_mb": 1}, "/predict/float32", gzip.compress(bytes(2**24)), {"content_encoding": "gzip"}),
        (
            {"max_body_mb": 1},
            "/v2/models/int8/infer",
            zlib.compress(bytes(2**24)),
            {"content_encoding": "deflate"},
        ),
        ({"max_images": 2}, "/predict/float32", b'{"images": ["", "", ""]}', {}),
        ({"max_images": 2}, "/v1/models/float32:predict", b'{"instances": ["", "", ""]}', {}),
        (
            {"max_tensor_elements": 999},
            "/v1/models/int8:predict",
            json.dumps({"inputs": [1] * 1000}).encode(),
            {},
        ),
        (
            {"max_tensor_elements": 999},
            "/v1/models/string:predict",
            json.dumps({"inputs": [""] * 99}).encode(),
            {},
        ),
        ({"max_json_depth": 9}, "/v1/models/int8:predict", b'{"inputs":' + b"[" * 9 + b"]" * 9 + b"}", {}),
        (
            {"max_json_depth": 64},
            "/v1/models/int8:predict",
            b'{"inputs":' + b"[" * 10**5 + b"]" * 10**5 + b"}",
            {},
        ),
        ({"max_json_depth": 100}, "/predict/int8", b'{"a":' * 10**5, {}),
    ],
    ids=range(10),
)
def test_a_refusal_names_its_limit(option, path, body, headers):
    status, _, reply = Echo(**option).post(path, body, **headers)
    assert status in (400, 413) and f"--{next(iter(option)).replace('_', '-')}" in reply.decode()


@pytest.mark.parametrize("shape", [[2**20, 2**20], [2**62, 4], [0, 2**62, 2**62], [-1], [1] * 99, [2**23]])
def test_a_tiny_message_can_t_declare_a_huge_tensor(echo, shape):
    tensor = {
        "dtype": "DT_FLOAT",
        "tensor_shape": {"dim": [{"size": side} for side in shape]},
        "float_val": [1],
    }
    with pytest.raises(TagserveError, match=r"limit|at most"):
        predict(echo, predict_pb2.PredictRequest(model_spec={"name": "float32"}, inputs={"x": tensor}))
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": [1]}]}
    assert echo.post("/v2/models/float32/infer", json.dumps(body).encode())[0] == 400


def test_the_compiled_messages_are_those_of_the_proto_files(tmp_path):
    shutil.copytree(ROOT / "deployments/contract/protos", tmp_path, dirs_exist_ok=True)
    sources = sorted(path.name for path in tmp_path.glob("*.proto"))
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-I.", "-o", "fresh", *sources], cwd=tmp_path, check=True
    )
    fresh, stored = (
        descriptor_pb2.FileDescriptorSet.FromString((tmp_path / name).read_bytes())
        for name in ("fresh", "compiled.binpb")
    )
    assert fresh == stored, "run `make protos`"
    assert protos.tf_serving.Tensor.DESCRIPTOR.full_name.startswith("tagserve.")
