"""A server started with TensorFlow Serving's command line, on its own test models."""

import json
import shutil

import numpy as np
import pytest

from tests.support.data import DATA, needs_data
from tests.support.images import png
from tests.support.inprocess import prepare_all
from tests.support.servers import Server, wait_until
from tests.support.stubs import Stubs, examples, refused

pytestmark = pytest.mark.slow

UPSTREAM = DATA / "tensorflow-serving"
FOLDERS = {
    "default": "half_plus_two_cpu",
    "tf2": "half_plus_two_tf2_cpu",
    "counter": "counter",
    "two": "half_plus_two_2_versions",
}
POLICY = "model_version_policy { specific { versions: 123 versions: 124 } } version_labels { key: 'stable' value: 123 }"


def write_config(root, *tags):
    entries = [
        f"config {{ name: '{tag}' base_path: '{root / 'models' / tag}' model_platform: 'tensorflow' {POLICY * (tag == 'two')} }}"
        for tag in tags
    ]
    (root / "draft").write_text(f"model_config_list {{ {' '.join(entries)} }}")
    (root / "draft").replace(root / "config")


@pytest.fixture(scope="module")
def drop_in(tmp_path_factory, numbered):
    root = tmp_path_factory.mktemp("drop_in")
    for number, folder in ((1, "a/1"), (2, "a/2"), (3, "b/1")):
        numbered(number, root / "models" / folder)
    upstream = FOLDERS if DATA.is_dir() else {}
    for tag, name in upstream.items():
        shutil.copytree(UPSTREAM / f"saved_model_{name}", root / "models" / tag)
    prepare_all(root / "models")
    write_config(root, "a", *upstream)
    (root / "batching").write_text(
        "max_batch_size { value: 7 }\nallowed_batch_sizes: 7\nnum_batch_threads { value: 8 }"
    )
    flags = [
        f"--model_config_file={root / 'config'}",
        "--model_config_file_poll_wait_seconds=1",
        "--enable_batching",
        f"--batching_parameters_file={root / 'batching'}",
        "--rest_api_num_threads=4",
        "--use_alts_credentials=false",
        f"--config={root / 'tagserve.yaml'}",
    ]
    (root / "tagserve.yaml").write_text("models: models\nallow-model-control: true\ncors-origin: http://file")
    env = {"TAGSERVE_CORS_ORIGIN": "http://variable", "TAGSERVE_HTTP_PORT": "1"}
    with (
        Server(None, *flags, env=env, port_flags=("--rest_api_port", "--port")) as server,
        Stubs(server.grpc) as server.stubs,
    ):
        server.models = root / "models"
        yield server


def post(server, path, **body):
    return server.http.post(f"/v1/models/{path}", json=body).json()


def test_its_flags_take_effect_or_are_warned_about(drop_in):
    assert "Warning: --rest_api_num_threads has no meaning here" in drop_in.output
    assert drop_in.http.get("/v2/models/a/config").json()["max_batch_size"] == 7
    assert "b" not in drop_in.client.models()


def test_a_variable_wins_over_the_config_file(drop_in):
    for origin, allowed in (("http://variable", True), ("http://file", False)):
        reply = drop_in.http.get("/models", headers={"origin": origin})
        assert ("access-control-allow-origin" in reply.headers) == allowed


@needs_data
def test_half_plus_two(drop_in):
    for wanted in ([], ["y"]):
        reply = drop_in.stubs.predict("default", "", wanted, x=np.float32([2]))
        assert list(reply.outputs["y"].float_val) == [3] and reply.model_spec.version.value == 123
    assert post(drop_in, "default:predict", instances=[2.0, 3.0, 4.0]) == {"predictions": [3, 3.5, 4]}
    assert post(drop_in, "default:predict", inputs=[[1, 2], [3, 4]]) == {"outputs": [[2.5, 3], [3.5, 4]]}
    assert post(drop_in, "tf2:predict", instances=[1.0, 2.0, 5.0]) == {"predictions": [2.5, 3, 4.5]}
    golden = json.loads((UPSTREAM / "half_plus_two_model_metadata.json").read_text())
    assert drop_in.http.get("/v1/models/default/metadata").json() == golden


@needs_data
@pytest.mark.parametrize("tag", ["default", "tf2"])
def test_half_plus_two_on_examples(drop_in, tag):
    rows = [{"x": 2.0}]
    assert post(drop_in, f"{tag}:classify", signature_name="classify_x_to_y", examples=rows) == {
        "results": [[["", 3]]]
    }
    assert post(drop_in, f"{tag}:regress", signature_name="regress_x_to_y", examples=rows) == {"results": [3]}
    regressed, classified = drop_in.stubs.multi_inference(
        tag, examples(rows), regress="regress_x_to_y", classify="classify_x_to_y"
    )
    assert (
        regressed.regression_result.regressions[0].value
        == classified.classification_result.classifications[0].classes[0].score
        == 3
    )


@needs_data
def test_the_counter_keeps_its_state(drop_in):
    def count(signature, **inputs):
        return drop_in.stubs.predict("counter", signature, **inputs).outputs["output"].float_val[0]

    counts = [count(name) for name in ("get_counter", "incr_counter", "reset_counter", "incr_counter")]
    assert [*counts, count("incr_counter_by", delta=np.float32(3))] == [0, 1, 0, 1, 4]


@needs_data
def test_a_version_policy_with_labels(drop_in):
    assert versions(drop_in, "two") == [("124", "AVAILABLE"), ("123", "AVAILABLE")]
    for path, version in (("two", "124"), ("two/labels/stable", "123")):
        assert drop_in.http.get(f"/v1/models/{path}/metadata").json()["model_spec"]["version"] == version


def versions(server, tag):
    return [
        (each["version"], each["state"])
        for each in server.http.get(f"/v1/models/{tag}").json()["model_version_status"]
    ]


def who_answers(server, tag):
    return int(server.client[tag].predict(png(0)).outputs["output_0"].item())


def test_polling_reloading_unloading_and_loading(drop_in, tmp_path, numbered):
    pids = drop_in.pids("a")
    write_config(drop_in.models.parent, "a", "b")
    drop_in.wait_for("b", (1, "ready"))
    assert drop_in.client.models().keys() == {"a", "b"} and drop_in.pids("a") == pids

    numbered(1, tmp_path / "1")
    assert "outside the folders" in refused(
        lambda: drop_in.stubs.reload({"name": "c", "base_path": str(tmp_path)}), "PERMISSION_DENIED"
    )
    first = {
        "name": "a",
        "base_path": str(drop_in.models / "a"),
        "model_version_policy": {"specific": {"versions": [1]}},
    }
    assert drop_in.stubs.reload(first).status.error_code == 0
    assert drop_in.client.models().keys() == {"a"} and who_answers(drop_in, "a") == 1
    wait_until(lambda: versions(drop_in, "a") == [("2", "END"), ("1", "AVAILABLE")])

    repository = "/v2/repository/models/a"
    assert (
        drop_in.http.post(f"{repository}/unload", headers={"origin": "https://elsewhere.example"}).status_code
        == 403
    )
    assert drop_in.http.post(f"{repository}/unload").status_code == 200
    assert drop_in.http.get("/v2/models/a/ready").status_code == 400
    assert drop_in.http.post("/v2/repository/index").json() == [
        {"name": "a", "state": "UNAVAILABLE", "reason": "unloaded"}
    ]
    assert (
        drop_in.http.post(f"{repository}/load", json={"parameters": {"file:1/m": "AA=="}}).status_code == 400
    )
    assert drop_in.http.post("/v2/repository/models/..%2Fb/load").status_code == 404
    assert drop_in.http.post(f"{repository}/load").status_code == 200 and who_answers(drop_in, "a") == 1
