"""Servers that many tests share. `zoo` has small models, for tests that only ask it things."""

import json
import shutil
from types import SimpleNamespace

import keras
import pytest
import tensorflow as tf
from playwright.sync_api import expect, sync_playwright

from tests.support import models, pipelines, toy, yolo
from tests.support.collector import collecting
from tests.support.guarded import ADMIN_KEY, guarded_server
from tests.support.inprocess import prepare_all
from tests.support.servers import NO_SCALE, Server, wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="session")
def zoo_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    made = SimpleNamespace(folder=folder)
    made.shapes = models.classifier(1)
    models.save(
        made.shapes,
        folder / "shapes.keras",
        "engine: openvino\nimage: {scale: -1..1}\noutput: {labels: [a, b, c, '<d>']}",
    )
    made.exported = models.classifier(2, keras)
    made.exported.export(folder / "exported/7", verbose=False)
    models.write(
        folder / "exported/model.yaml",
        "engine: tensorflow\nimage: {scale: 0..1}\nversions: {labels: {stable: 7}}",
    )
    models.jpeg_saved_model(folder / "jpegs/1")
    models.plain_tensors(folder / "plain/3")
    models.echo(
        folder / "patient", [None, 16, 16, 3], "image: {scale: 0..1}\nbatch: {max_size: 3, wait_ms: 10000}"
    )
    models.export(folder / "unscaled", lambda image: {"output_0": image + 0}, image=[None, 16, 16, 3])
    models.export(
        folder / "planes",
        lambda x: {"y": tf.reduce_mean(x, [2, 3])},
        "image: {scale: 0..255, fast_decode: true}",
        x=[None, 3, 16, 16],
    )
    models.export(
        folder / models.MASK_TAG,
        lambda x: {"y": tf.nn.softmax(x)},
        "image: {scale: 0..1}",
        x=[None, 20, 20, 3],
    )
    pipelines.write_reader(folder)
    for task in ("segment", "pose"):
        yolo.write(folder / task, "onnx", task=task)
    (folder / "broken.keras").write_bytes(b"not a model")
    prepare_all(folder, NO_SCALE)
    return made


@pytest.fixture(scope="session")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="session")
def zoo(zoo_models, collector):
    # Only requests that bring a trace are traced.
    tracing = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    flags = "--max-body-mb", 64, "--cors-origin", "http://server.test"
    with Server(
        zoo_models.folder, *flags, env=NO_SCALE | tracing | {"TAGSERVE_ADMIN_KEY": ADMIN_KEY}
    ) as server:
        yield server


@pytest.fixture
def keeping(zoo, tmp_path):
    """Gives a tag of the zoo `capture` for one test, and returns the tag's folder of captures."""
    before = {}

    def keep(file, tag, **settings):
        path, pids = zoo.models / file, zoo.pids(tag)
        before[tag] = path, (text := path.read_text() if path.exists() else ""), pids
        path.write_text(
            f"{text.removeprefix('{}')}\ncapture: {json.dumps({'to': str(tmp_path), **settings})}"
        )
        wait_until(lambda: zoo.model(tag)["capture"])
        return tmp_path / tag

    yield keep
    for path, text, _ in before.values():
        path.write_text(text or "{}")
    wait_until(lambda: not any(zoo.model(tag)["capture"] for tag in before))
    assert all(zoo.pids(tag) == pids for tag, (_, _, pids) in before.items())  # nothing restarted


@pytest.fixture(scope="session")
def changing(tmp_path_factory):
    """A server to which tests add tags of their own."""
    folder = tmp_path_factory.mktemp("changing") / "models"
    toy.write(folder / "neighbour", 3)
    # After a failure, the access log tells where each request's time went.
    flags = "--poll-seconds", 0.2, "--no-dashboard", "--access-log", folder.with_name("access.log")
    with Server(folder, *flags, env=toy.ENVIRONMENT) as server:
        neighbour = server.pids("neighbour")
        yield server
        assert server.pids("neighbour") == neighbour  # no other model ever restarted


@pytest.fixture(scope="session")
def guarded(tmp_path_factory, numbered):
    with guarded_server(tmp_path_factory.mktemp("guarded"), numbered) as server:
        yield server


@pytest.fixture(scope="session")
def gated(tmp_path_factory):
    """A model that holds each request while the file `gate` exists."""
    folder = tmp_path_factory.mktemp("gated")
    models.echo(folder / "models/m", [None, 8, 8, 3], "module: hooks.py")
    hooks = f"""
        import pathlib, time

        def postprocess(outputs):
            while pathlib.Path({str(folder / "gate")!r}).exists():
                pathlib.Path({str(folder / "waiting")!r}).touch()
                time.sleep(0.05)
            return "answered"
        """
    models.write(folder / "models/m/hooks.py", hooks)
    prepare_all(folder / "models")
    return folder


@pytest.fixture
def page():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        # No other name resolves, so neither a page nor the browser itself reaches beyond loopback.
        rules = "--host-resolver-rules=MAP server.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[rules, "--no-proxy-server"])
        page = browser.new_page(ignore_https_errors=True, permissions=["clipboard-read", "clipboard-write"])
        page.set_default_timeout(60_000)
        page.asked, page.errors = [], []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and page.errors.append(said.text))
        # Playwright starts to catch choosers some time after the first listener, and a key press is faster.
        page.on("filechooser", lambda chooser: None)
        yield page
