"""The clients, and handles inside Ray."""

import asyncio
import gc
import io
import select
import socket
import subprocess
import sys
import threading
import tracemalloc
from contextlib import aclosing

import numpy as np
import pytest
from PIL import Image

from serve_app import AsyncClient, Client, TagserveError
from serve_app.client.newest import newest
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


def test_predict_takes_a_path_a_file_bytes_a_pil_image_or_pixels(zoo, zoo_models, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(1))
    expected = zoo_models.shapes(pixels(1)[None] / 127.5 - 1)[0]
    Image.open(path).save(just_written := io.BytesIO(), "PNG")
    with path.open("rb") as file, path.open() as as_text:
        for image in (path, str(path), png(1), Image.open(path), pixels(1), file, just_written):
            answer = zoo.client["shapes"].predict(image, raw=True)
            np.testing.assert_allclose(answer.outputs["output_0"], expected, atol=1e-4)
        assert "'rb'" in zoo.client["shapes"].predict_many([as_text])[0].message
    assert "closed file" in zoo.client["shapes"].predict_many([file])[0].message


def test_a_caller_sets_the_request_s_id_and_headers_and_reads_its_timing(zoo):
    answer = zoo.client["page"].predict(png(1), request_id="order-17")
    assert answer.request_id == "order-17"
    assert list(answer.timing) == ["read", "queue", "decode", "engine", "step1", "step2", "step3", "total"]
    assert 0 < answer.timing["step1"] <= answer.timing["engine"] < answer.timing["total"]
    with Client(zoo.url, headers={"X-Request-Id": "all"}) as client:
        tensor = pixels(0)[None] / 255
        assert client["shapes"].predict_tensors(tensor).request_id == "all"
        outputs = client["shapes"].predict_tensors(tensor, headers={"x-request-ID": "one"})
        assert outputs.request_id == "one" and outputs.timing["engine"] > 0
        with pytest.raises(TagserveError) as caught:
            client["shapes"].predict(b"junk")
        assert caught.value.request_id == "all"
        for wrong in ({"request_id": "order 17"}, {"headers": {"a": "b\nc"}}):
            with pytest.raises(TagserveError, match=r"A request id has|printable ASCII"):
                client["shapes"].predict(png(1), **wrong)


def test_a_url_is_never_fetched_and_the_caller_is_told(zoo):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a.jpg"
        bodies = [
            {"content": url},
            {"json": {"images": [url]}},
            {"json": {"url": url}},
            {"files": {"image": (None, url)}},
            {"data": {"url": url}},
        ]
        said = [zoo.http.post("/predict/shapes", **body).text for body in bodies]
        said.append(zoo.http.post("/v1/models/page:predict", json={"instances": [url]}).text)
        said.append(zoo.client["shapes"].predict_many([url])[0].message)
        assert all("never fetches" in each for each in said), said
        assert select.select([bait], [], [], 0)[0] == []


def test_a_stream_answers_the_newest_frame_and_goes_on_after_a_failure(zoo):
    """The source makes five frames for each answer."""

    def camera(answered, made):
        for seed in range(16):
            yield b"junk" if seed == 10 else png(seed)
            if seed % 5 == 0:
                made.release()
                assert answered.acquire(timeout=60)
        made.release()
        raise EOFError("unplugged")

    def check(results):
        assert [frame for frame, _ in results] == [png(0), png(5), b"junk", png(15)]
        labels = [getattr(answer, "code", None) or answer.label for _, answer in results]
        assert labels.pop(2) == "bad_image"
        assert labels == [zoo.client["shapes"].predict(png(seed)).label for seed in (0, 5, 15)]

    def took(result):
        results.append(result)
        answered.release()
        assert made.acquire(timeout=60) and (results[1:] or made.acquire(timeout=60))

    answered, made, results = threading.Semaphore(0), threading.Semaphore(0), []
    with pytest.raises(EOFError):
        for result in zoo.client["shapes"].stream(camera(answered, made)):
            took(result)
    check(results)

    async def watch():
        async with AsyncClient(zoo.url) as client:
            async for result in client["shapes"].stream(camera(answered, made)):
                took(result)

    results = []
    with pytest.raises(EOFError):
        asyncio.run(watch())
    check(results)


def test_a_frame_keeps_its_pixels_though_the_camera_reuses_its_buffer():
    def camera():
        yield (buffer := pixels(0).copy())
        buffer[:] = 0
        wiped.set()

    wiped = threading.Event()
    (frame,) = newest(camera())
    assert wiped.is_set() and (frame == pixels(0)).all()


def test_a_stream_outlasts_its_server_and_ends_its_source():
    async def camera():
        try:
            while True:
                yield png(0)
        finally:
            closed.set()

    async def watch():
        async with (
            AsyncClient(f"127.0.0.1:{free_port()}") as client,
            aclosing(client["m"].stream(camera())) as answers,
        ):
            return [(await anext(answers))[1].code for _ in range(2)]

    closed = threading.Event()
    assert asyncio.run(watch()) == ["unavailable"] * 2 and closed.is_set()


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
assert handle.predict.remote("page", data, threshold=1.1).result() == {"model": "page", "version": 1, "versions": {"lines": 1}, "boxes": [], "text": ""}
try:
    handle.predict.remote("nope", data).result()
except TagserveError as error:
    print(error.code, one["classes"][0]["index"], many[0]["classes"][0]["index"], many[2]["classes"][0]["index"], tensors["output_0"].argmax())
"""
    best = str(zoo.client["shapes"].predict(png(1)).classes[0].index)
    assert python(script, zoo.printed("Ray"), tmp_path / "a.png").split() == ["unknown_model", *[best] * 4]


def test_a_sent_image_is_freed_without_the_garbage_collector(zoo):
    """That counts objects and not bytes, so it would let gigabytes of frames pile up."""
    model, frame = zoo.client["shapes"], encoded(np.zeros((1000, 1000, 3), np.uint8), "BMP")
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(10):
            model.predict(frame)
        assert tracemalloc.get_traced_memory()[0] < len(frame)
    finally:
        tracemalloc.stop()
        gc.enable()
