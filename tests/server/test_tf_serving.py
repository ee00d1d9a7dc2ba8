"""TensorFlow Serving's API, with its own stubs and with plain JSON."""

import base64
import gzip
import io
import json

import grpc
import numpy as np
import pytest
import tensorflow as tf
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, model_management_pb2

from tests.support.images import encoded, pixels, png
from tests.support.stubs import Stubs, examples, refused


@pytest.fixture(scope="module")
def stubs(zoo):
    with Stubs(zoo.grpc) as connected:
        yield connected


def post(zoo, path, body, **options):
    return zoo.http.post(f"/v1/models/{path}", content=json.dumps(body), **options)


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


@pytest.mark.parametrize(
    ("body", "reply"),
    [
        ({"instances": [[2], [3]]}, {"predictions": [[3], [3.5]]}),
        ({"instances": [2, 3]}, {"predictions": [3, 3.5]}),
        ({"instances": [{"x": [2, 4]}]}, {"predictions": [[3, 4]]}),
        ({"inputs": 2}, {"outputs": 3}),
        ({"inputs": {"x": [[float("inf")]], "other": 1}, "more": 1}, {"outputs": [[float("inf")]]}),
        ({"signature_name": "scalar", "inputs": [[1], [2]]}, {"outputs": 3}),
        (
            {"signature_name": "pair", "instances": [{"a": 2**40, "s": "é"}, {"a": 1, "s": b64(b"b")}]},
            {"predictions": [{"twice": 2**41, "text": "é", "raw_bytes": b64("é".encode())}, {"twice": 2, "text": "b", "raw_bytes": b64(b"b")}]},
        ),
        ({"signature_name": "pair", "inputs": {"a": [1], "s": ["b"]}}, {"outputs": {"twice": [2], "text": ["b"], "raw_bytes": [b64(b"b")]}}),
    ],
    ids=range(8),
)  # fmt: skip
def test_predict_in_rows_and_columns(zoo, body, reply):
    assert post(zoo, "plain:predict", body).json() == reply


def test_versions_labels_and_gzip(zoo, zoo_models):
    body = json.dumps({"instances": (pixels(1)[None] / 255).tolist()}).encode()
    for path in (
        "/v1/models/exported",
        "/V1/MODELS/exported/versions/007",
        "/v1/models/exported/labels/stable",
    ):
        reply = zoo.http.post(
            f"{path}:predict", content=gzip.compress(body), headers={"content-encoding": "gzip"}
        )
        np.testing.assert_allclose(
            reply.json()["predictions"], zoo_models.exported(pixels(1)[None] / 255), atol=1e-5
        )


def test_classify_regress_and_multi_inference(zoo, stubs):
    rows = [{"x": 2.0}, {"x": 0.5, "k": 10}]
    body = {"context": {"k": 3}, "examples": rows}
    assert post(zoo, "plain:regress", body | {"signature_name": "regress"}).json() == {"results": [6, 5]}
    classes = [[["up", 2], ["down", -2]], [["up", 0.5], ["down", -0.5]]]
    assert post(zoo, "plain:classify", body | {"signature_name": "classify"}).json() == {"results": classes}

    given = examples(rows, context={"k": 3})
    both = stubs.multi_inference("plain", given, classify="classify", regress="regress")
    classified, regressed = (
        stubs.classify("plain", given, "classify"),
        stubs.regress("plain", given, "regress"),
    )
    assert [
        [[each.label, each.score] for each in row.classes] for row in classified.result.classifications
    ] == classes
    assert [each.value for each in regressed.result.regressions] == [6, 5]
    assert (both[0].classification_result, both[1].regression_result) == (classified.result, regressed.result)


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        ("none:predict", {"inputs": 1}, 404, "Servable not found for request: Latest(none)"),
        ("plain/versions/5:predict", {"inputs": 1}, 404, "Specific(plain, 5)"),
        ("broken:predict", {"inputs": 1}, 404, "Latest(broken)"),
        ("plain/labels/x:predict", {"inputs": 1}, 400, "Unrecognized servable version label"),
        (f"plain/versions/{2**63}:predict", {"inputs": 1}, 400, "Failed to convert version"),
        ("plain:PREDICT", {"inputs": 1}, 400, "Malformed request"),
        ("plain/metadata", {}, 400, "Malformed request"),
        ("plain:predict", {"inputs": 1, "signature_name": "s"}, 400, "not found in signature def"),
        (
            "plain:predict",
            {"inputs": 1, "signature_name": 1},
            400,
            "'signature_name' key must be a string value.",
        ),
        ("plain:predict", {"inputs": 1, "instances": [1]}, 400, "not both"),
        ("plain:predict", {"instances": []}, 400, "at least one"),
        ("plain:predict", {"instances": [[1], [2, 3]]}, 400, "rectangular"),
        ("plain:predict", {"instances": [b64(b"a")]}, 400, "not of expected type: float"),
        ("plain:predict", {"instances": [{"z": 1}]}, 400, "It takes x"),
        ("plain:predict", {"instances": [[1]], "signature_name": "scalar"}, 400, "Send 'inputs'"),
        ("plain:regress", {"examples": [{"x": [1, 2.0]}], "signature_name": "regress"}, 400, "only floats"),
        ("plain:regress", {"examples": [{"x": 1.0}]}, 400, "does not take serialized examples"),
        ("plain:regress", {"examples": [{"x": 1.0}], "signature_name": "classify"}, 400, "Regress needs"),
        (
            "shapes:predict",
            {"instances": [b64(png(0)), b64(b"\x01junk")]},
            400,
            "Image 1: This is not an image",
        ),
    ],
    ids=range(19),
)
def test_errors_have_its_shape_statuses_and_words(zoo, path, body, status, says):
    reply = post(zoo, path, body)
    assert (reply.status_code, list(reply.json())) == (status, ["error"]) and says in reply.json()["error"]


def test_status_and_metadata(zoo, stubs):
    available = {"version": "3", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert zoo.http.get("/v1/models/plain").json() == {"model_version_status": [available]}
    (failed,) = stubs.models.GetModelStatus(
        get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "broken"})
    ).model_version_status
    assert (
        failed.state == failed.END
        and failed.status.error_code
        and "not a Keras file" in failed.status.error_message
    )
    assert (
        "Could not find version 9 of model plain"
        in zoo.http.get("/v1/models/plain/versions/9").json()["error"]
    )
    assert zoo.http.get("/v1/models").status_code == 400

    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "plain"}, metadata_field=["signature_def"]
    )
    got = get_model_metadata_pb2.SignatureDefMap()
    assert stubs.predictions.GetModelMetadata(request).metadata["signature_def"].Unpack(got)
    saved = SavedModel.FromString((zoo.models / "plain/3/saved_model.pb").read_bytes())
    assert dict(got.signature_def) == {
        name: each for name, each in saved.meta_graphs[0].signature_def.items() if not name.startswith("__")
    }


def test_a_keras_file_has_the_names_that_its_export_would(zoo):
    def names(tag):
        signatures = zoo.http.get(f"/v1/models/{tag}/metadata").json()["metadata"]["signature_def"][
            "signature_def"
        ]
        return {name: (list(each["inputs"]), list(each["outputs"])) for name, each in signatures.items()}

    assert names("shapes") == names("exported")
    body = {"instances": [b64(png(0))]}
    assert (
        post(zoo, "shapes:predict", body | {"signature_name": "serve"}).json()
        == post(zoo, "shapes:predict", body).json()
    )


def test_grpc_predict_answers_in_typed_fields_with_the_resolved_spec(stubs):
    reply = stubs.predict("plain", x=np.float32([2]))
    assert list(reply.outputs["y"].float_val) == [3]
    assert (reply.model_spec.name, reply.model_spec.version.value, reply.model_spec.signature_name) == (
        "plain",
        3,
        "serving_default",
    )
    assert list(stubs.predict("plain", "pair", ["text"], a=np.int64([1]), s=[b"\0"]).outputs) == ["text"]
    assert list(stubs.predict("plain", "scaled", x=np.float32([[2]])).outputs["y"].float_val) == [6]
    large = np.arange(2_000_000, dtype=np.float32)[None]  # past gRPC's usual 4 MB, both ways
    np.testing.assert_array_equal(
        tf.make_ndarray(stubs.predict("plain", x=large).outputs["y"]), large / 2 + 2
    )


def test_ten_jpegs_in_one_string_tensor_are_answered_in_order(stubs):
    jpegs = [encoded(np.full((8, 8, 3), (20 * number, 0, 255), np.uint8), "JPEG") for number in range(10)]
    outputs = stubs.predict("jpegs", "predict_images", images=jpegs).outputs
    assert list(outputs["echo_bytes"].string_val) == jpegs
    expected = [2 * np.asarray(Image.open(io.BytesIO(each))).mean((0, 1)) for each in jpegs]
    np.testing.assert_allclose(tf.make_ndarray(outputs["scores"]), expected, atol=6)


def test_grpc_errors(stubs):
    x, huge = np.float32([1]), tf.make_tensor_proto(1.0, shape=[10**6, 10**6])
    for call, code, says in [
        (lambda: stubs.predict("none", x=x), "NOT_FOUND", "Latest(none)"),
        (lambda: stubs.predict("", x=x), "INVALID_ARGUMENT", "Missing ModelSpec"),
        (lambda: stubs.predict("plain", "s", x=x), "FAILED_PRECONDITION", 'Serving signature key "s" not found.'),
        (lambda: stubs.predict("plain", x=x, z=x), "INVALID_ARGUMENT", "input size does not match signature"),
        (lambda: stubs.predict("plain", x=np.uint8([1])), "INVALID_ARGUMENT", "this request has uint8"),
        (lambda: stubs.predict("plain", x=huge), "INVALID_ARGUMENT", "--max-tensor-elements"),
        (lambda: stubs.predict("plain", "", ["z"], x=x), "INVALID_ARGUMENT", "output tensor alias not found in signature"),
        (lambda: stubs.predict("plain", "", ["y", "y"], x=x), "INVALID_ARGUMENT", "duplicate output tensor alias"),
        (lambda: stubs.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(b"\x0a\x7f"), "INVALID_ARGUMENT", "cut short"),
        (lambda: stubs.models.HandleReloadConfigRequest(model_management_pb2.ReloadConfigRequest()), "PERMISSION_DENIED", "--allow-model-control"),
    ]:  # fmt: skip
        assert says in refused(call, code)


def test_standard_health_checks(stubs):
    health, serving = health_pb2_grpc.HealthStub(stubs.channel), health_pb2.HealthCheckResponse.SERVING
    assert health.Check(health_pb2.HealthCheckRequest(service="PredictionService")).status == serving
    watch = health.Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == serving
    watch.cancel()
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health.Check(health_pb2.HealthCheckRequest(service="other"))
