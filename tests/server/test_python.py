"""The clients, and handles inside Ray."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from serve_app import AsyncClient, Client, TagserveError
from serve_app.launch.cluster import free_port
from tests.support.images import encoded, pixels, png


def python(script, *arguments):
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True, timeout=180
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_importing_the_client_loads_neither_tensorflow_nor_ray():
    script = "from serve_app import AsyncClient, Client, serve_models; import sys; print(*sys.modules)"
    assert not {"tensorflow", "keras", "ray", "openvino"} & set(python(script).split())


def test_predict_takes_a_path_bytes_a_pil_image_or_pixels(zoo, zoo_models, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(1))
    expected = zoo_models.shapes(pixels(1)[None] / 127.5 - 1)[0]
    for image in (path, str(path), png(1), Image.open(path), pixels(1)):
        answer = zoo.client["shapes"].predict(image, raw=True)
        np.testing.assert_allclose(answer.outputs["output_0"], expected, atol=1e-4)


def test_predict_raises_and_predict_many_keeps_places(zoo):
    bad = [b"junk", "no/such/file.jpg", pixels(1) / 255, b'{"images": []}', None]
    for image in bad:
        with pytest.raises(TagserveError) as caught:
            zoo.client["shapes"].predict(image)
        assert caught.value.code == "bad_image"
    answers = zoo.client["shapes"].predict_many([png(0), *bad, png(0)], top_k=2)
    assert [isinstance(each, TagserveError) for each in answers] == [False, *[True] * 5, False]
    assert len(answers[0].classes) == 2 and zoo.client["shapes"].predict_many([]) == []
    with pytest.raises(TagserveError, match="no model 'nope'"):
        zoo.client["nope"].predict_many([png(0)])


def test_tensors_keep_their_types_and_strings_their_bytes(zoo):
    jpeg = encoded(pixels(0), "JPEG") + b"\0\0"
    outputs = zoo.client["jpegs"].predict_tensors({"images": [jpeg, jpeg[:-2]]})
    assert outputs["echo_bytes"].tolist() == [jpeg, jpeg[:-2]]
    assert (outputs["scores"].dtype, outputs["scores"].shape, outputs.version) == (np.float32, (2, 3), 1)


def test_the_async_client(zoo):
    async def ask():
        async with AsyncClient(zoo.url) as client:
            model = client["exported"]
            each = await asyncio.gather(
                *(model.predict(png(seed), version_label="stable") for seed in range(8))
            )
            many = await model.predict_many(map(png, range(8)))
            tensors = await model.predict_tensors(np.stack([pixels(seed) for seed in range(8)]) / 255)
            return each, many, tensors, await client.models()

    each, many, tensors, listed = asyncio.run(ask())
    best = tensors["output_0"].argmax(axis=1).tolist()
    assert [a.classes[0].index for a in each] == [a.classes[0].index for a in many] == best
    assert each[0].version == listed["exported"]["version"] == 7


def test_no_server_is_a_clear_error():
    with pytest.raises(TagserveError, match="tagserve run"):
        Client(f"127.0.0.1:{free_port()}")["m"].predict(png(0))


def test_a_handle_has_the_same_three_calls(zoo, tmp_path):
    (tmp_path / "a.png").write_bytes(png(1))
    script = """
import sys, numpy as np, ray, ray.serve
from PIL import Image
from serve_app import TagserveError
ray.init(sys.argv[1], logging_level="ERROR")
handle = ray.serve.get_app_handle("tagserve")
data = open(sys.argv[2], "rb").read()
one = handle.predict.remote("shapes", data, top_k=1).result()
many = handle.predict_many.remote("shapes", [Image.open(sys.argv[2]), sys.argv[2], np.asarray(Image.open(sys.argv[2]))]).result()
assert many[1]["error"]["code"] == "bad_image" and one["version"] == 1
tensors = handle.predict_tensors.remote("shapes", {"image": np.asarray(Image.open(sys.argv[2]))[None] / 127.5 - 1}).result()
assert handle.predict.remote("page", data, threshold=1.1).result() == {"model": "page", "version": 1, "versions": {"lines": 1, "letters": 1}, "boxes": [], "text": ""}
try:
    handle.predict.remote("nope", data).result()
except TagserveError as error:
    print(error.code, one["classes"][0]["index"], many[0]["classes"][0]["index"], many[2]["classes"][0]["index"], tensors["output_0"].argmax())
"""
    best = str(zoo.client["shapes"].predict(png(1)).classes[0].index)
    assert python(script, zoo.printed("Ray"), tmp_path / "a.png").split() == ["unknown_model", *[best] * 4]
