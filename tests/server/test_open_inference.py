"""The Open Inference Protocol, with tritonclient and with plain JSON."""

import json
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest

from deployments.contract.protos import open_inference
from tests.support import stubs
from tests.support.data import OTHER_PYTHON, needs_other_python
from tests.support.images import pixels, png

X = {"name": "x", "datatype": "FP32", "shape": [2, 1], "data": [2, 4]}


@needs_other_python
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tritonclient(zoo, zoo_models, tmp_path, protocol):
    numbers = np.float32(pixels(1)[None] / 127.5 - 1)
    (tmp_path / "a").write_bytes(png(1))
    np.save(tmp_path / "a.npy", numbers)
    address = zoo.grpc if protocol == "grpc" else f"127.0.0.1:{zoo.port}"
    script = Path(stubs.__file__).with_name("triton_client.py")
    result = subprocess.run(
        [OTHER_PYTHON, "-I", script, protocol, address, tmp_path / "a"],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    said, expected = json.loads(result.stdout), np.asarray(zoo_models.shapes(numbers))

    np.testing.assert_allclose(said["scores"], [expected] * 5, atol=1e-4)
    assert said["health"] == [True, True, True, False, False] and "classification" in said["extensions"]
    assert (said["id"], said["pair"]) == ("r7", [[8], "ff00"])
    assert (said["index"]["shapes"], said["index"]["broken"]) == ("READY", "UNAVAILABLE")
    for text, index in zip(said["classes"], np.argsort(-expected[0])[:2], strict=True):
        score, *rest = text.split(":")
        assert (float(score), rest) == (
            pytest.approx(expected[0, index], abs=1e-4),
            [str(index), ["a", "b", "c", "<d>"][index]],
        )
    # What Triton's image example reads.
    (about,), (configured,) = said["metadata"]["inputs"], said["config"]["input"]
    assert (about["datatype"], list(map(int, about["shape"]))) == ("FP32", [-1, 16, 16, 3])
    assert (configured["format"], list(map(int, configured["dims"])), said["config"]["max_batch_size"]) == (
        "FORMAT_NHWC",
        [16, 16, 3],
        32,
    )
    statuses = (
        ["404", "400", "400", "403", "404", "404"]
        if protocol == "http"
        else [
            "NOT_FOUND",
            "INVALID_ARGUMENT",
            "INVALID_ARGUMENT",
            "PERMISSION_DENIED",
            "NOT_FOUND",
            "NOT_FOUND",
        ]
    )
    assert [each.split()[0].removeprefix("StatusCode.") for each in said["errors"]] == statuses

    everything, (model,), (version,) = said["statistics"]
    assert "statistics" in said["extensions"] and model == version and model in everything
    assert {"plain", "exported"} <= {each["name"] for each in everything}
    ours, stages = {"model": "shapes", "version": model["version"]}, model["inference_stats"]
    assert int(model["inference_count"]) == zoo.metric("images_total", **ours)
    assert int(stages["success"]["count"]) == zoo.metric("requests_total", outcome="ok", **ours)
    assert sum(int(stages[each]["count"]) for each in ("success", "fail")) == zoo.metric(
        "requests_total", **ours
    )
    names = {"success": "request", "queue": "queue", "compute_input": "decode", "compute_infer": "engine"}
    for theirs, stage in names.items():
        assert int(stages[theirs]["ns"]) / 1e9 == pytest.approx(
            zoo.metric(f"{stage}_seconds_sum", **ours), abs=1e-8
        )
    assert int(stages["queue"]["count"]) == zoo.metric("queue_seconds_count", **ours)


def test_a_null_id_is_none_and_the_platform_follows_the_format(zoo):
    reply = zoo.http.post("/v2/models/plain/infer", json={"id": None, "inputs": [X]})
    assert reply.is_success and "id" not in reply.json()
    platforms = [zoo.http.get(f"/v2/models/{tag}").json()["platform"] for tag in ("plain", "pose")]
    assert platforms == ["tensorflow_savedmodel", "onnxruntime_onnx"]


def test_plain_json_and_a_bare_tensor(zoo):
    assert zoo.http.post("/v2/models/plain/versions/3/infer", json={"id": "7", "inputs": [X]}).json() == {
        "id": "7",
        "model_name": "plain",
        "model_version": "3",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [2, 1], "data": [3, 4]}],
    }
    bare = zoo.http.post(
        "/v2/models/plain/infer",
        content=np.float32(2).tobytes(),
        headers={"inference-header-content-length": "0"},
    )
    assert bare.content.endswith(b"}" + np.float32(3).tobytes())


@pytest.mark.parametrize(
    ("body", "status", "says"),
    [
        ({"inputs": [X | {"data": [[1], [2, 3]]}]}, 400, "rectangular"),
        ({"inputs": [X | {"data": [1]}]}, 400, "1 values"),
        ({"inputs": [X | {"data": ["a", "b"]}]}, 400, "not of expected type"),
        ({"inputs": [X | {"datatype": "FLOAT"}]}, 400, "Use one of"),
        ({"inputs": [X | {"name": "z"}]}, 400, "It has: x"),
        ({"inputs": [X, X]}, 400, "twice"),
        ({"inputs": [X | {"shape": [10**9, 10**9]}]}, 400, "--max-tensor-elements"),
        ({"inputs": [X], "outputs": [{"name": "z"}]}, 400, "It has: y"),
        (
            {
                "inputs": [
                    {"name": "x", "datatype": "FP32", "shape": [1], "parameters": {"binary_data_size": 4}}
                ]
            },
            400,
            "add up",
        ),
        ({"inputs": [X | {"parameters": {"shared_memory_region": "r"}}]}, 501, "Shared memory"),
    ],
    ids=range(10),
)
def test_errors(zoo, body, status, says):
    reply = zoo.http.post("/v2/models/plain/infer", json=body)
    assert (reply.status_code, list(reply.json())) == (status, ["error"]) and says in reply.json()["error"]


def test_an_error_in_a_stream_carries_its_request_s_id(zoo):
    asked = [open_inference.InferRequest(model_name=tag, id=f"for {tag}") for tag in ("none", "shapes")]
    with grpc.insecure_channel(zoo.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        sent = stream((each.SerializeToString() for each in asked), timeout=60)
        replies = list(map(open_inference.StreamResponse.FromString, sent))
    errors = {each.infer_response.id: each.error_message for each in replies}
    assert "no model" in errors["for none"] and "image" in errors["for shapes"]
