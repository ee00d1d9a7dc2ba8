"""Pipelines answer rightly, by every way in."""

import base64
import json
import shutil

import pytest

from benchmarks.ocr import install_rapidocr, open_rapidocr, rendered_page, write_ocr
from tests.support import pipelines
from tests.support.images import encoded
from tests.support.servers import Server, tagserve, wait_until
from tests.support.stubs import Stubs

PAGE, TEXT = pipelines.draw_page()


def test_a_page_is_read_on_every_route(zoo):
    image = base64.b64encode(file := encoded(PAGE)).decode()
    answer = zoo.client["page"].predict(file)
    assert answer.text == TEXT and [box.text for box in answer.boxes] == TEXT.split()
    assert answer.boxes[0].models["letters"].confidence > 0.5
    assert zoo.client["page"].predict(file, threshold=1.1).boxes == []

    reply = zoo.http.post("/v1/models/page:predict", json={"instances": [{"b64": image}] * 2}).json()
    assert list(map(json.loads, reply["predictions"])) == [answer.data] * 2
    header = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "parameters": {}}]}
    header["inputs"][0]["parameters"]["binary_data_size"] = len(file) + 4
    body = json.dumps(header).encode()
    reply = zoo.http.post(
        "/v2/models/page/infer",
        content=body + len(file).to_bytes(4, "little") + file,
        headers={"inference-header-content-length": str(len(body))},
    ).json()
    assert json.loads(*reply["outputs"][0]["data"]) == answer.data
    with Stubs(zoo.grpc) as stubs:
        (output,) = stubs.predict("page", image=[file]).outputs.values()
    assert json.loads(*output.string_val) == answer.data

    assert zoo.model("page")["steps"] == ["model lines", "crop", "model letters"]
    wait_until(lambda: zoo.metric("images_total", model="letters") >= 4 * len(answer.boxes))
    assert zoo.metric("images_total", model="page") >= 5


def test_the_commands_know_a_pipeline(zoo, tmp_path):
    PAGE.save(tmp_path / "page.png")
    printed = tagserve("predict", "page", tmp_path, "--url", zoo.url, "--format", "jsonl").stdout
    assert json.dumps(TEXT) in printed
    about = json.loads(tagserve("inspect", zoo.models / "page.yaml", "--json").stdout)
    assert (about["format"], about["output"]["kind"], about["reason"]) == ("Pipeline", "text", None)
    for name in ("lines", "letters"):
        shutil.copytree(zoo.models / name, tmp_path / "models" / name)
    (tmp_path / "models/odd.yaml").write_text("steps: [{model: letters}, crop]")
    (tmp_path / "models/page.yaml").write_text((zoo.models / "page.yaml").read_text())
    planned = tagserve("plan", tmp_path / "models", check=False)
    assert "\npage " in planned.stdout and "odd v1: Step 2 (crop): It needs boxes" in planned.stderr


@pytest.mark.slow
def test_real_text_models_read_a_page_as_their_makers_pipeline_does(tmp_path):
    install_rapidocr(tmp_path / "rapidocr")
    write_ocr(tmp_path / "rapidocr", tmp_path / "models")
    page, lines = rendered_page()
    with Server(tmp_path / "models") as server:
        ours = server.client["ocr"].predict(page).text.splitlines()
    exact = sum(line == truth for line, truth in zip(ours, lines, strict=True))
    assert len(lines) >= 20 and exact >= 0.95 * len(lines), ours
    assert exact >= len(set(open_rapidocr(tmp_path / "rapidocr")(encoded(page))) & set(lines)) - 1
