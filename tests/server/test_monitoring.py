"""Metrics, request ids and previews."""

import base64
import re
from contextlib import suppress

import httpx
import numpy as np

from tests.support.images import opened, pixels, png
from tests.support.models import MASK_TAG
from tests.support.servers import ray_token, wait_until


def test_metrics_count_requests_images_stages_and_failures(zoo):
    def figures():
        ours = {"model": "exported", "version": "7"}
        names = (
            "images_total",
            *(f"{stage}_seconds_count" for stage in ("request", "queue", "decode", "engine")),
        )
        outcomes = [zoo.metric("requests_total", outcome=each, **ours) for each in ("ok", "bad_image")]
        return np.array(outcomes + [zoo.metric(name, **ours) for name in (*names, "batch_size_count")])

    before = figures()
    zoo.client["exported"].predict_many([png(0), png(1), png(2), b"junk"])
    zoo.http.post("/predict/exported", content=b"junk")
    zoo.ask_each_protocol("exported", png(0))
    assert (figures() - before).tolist() == [7, 1, 9, 7, 7, 7, 7, 7]
    assert (zoo.metric("replicas", model="exported"), zoo.metric("queue_depth")) == (1, 0)
    assert zoo.metric("load_failures_total", model="broken") == zoo.metric("load_failures_total") == 1


def test_made_up_tags_make_no_series(zoo):
    zoo.http.post("/predict/made-up", content=png(0))
    assert zoo.metric("requests_total", model="", outcome="unknown_model") >= 1
    assert "made-up" not in zoo.http.get("/metrics").text


def test_the_same_figures_reach_ray_s_metrics(zoo):
    zoo.client[MASK_TAG].predict(png(0))
    counted = zoo.metric("images_total", model=MASK_TAG)
    agents = [each for each in zoo.family() if "DashboardAgent" in " ".join(each.cmdline())]
    ports = [each.laddr.port for each in agents[0].net_connections() if each.status == "LISTEN"]

    token = {"authorization": f"Bearer {ray_token()}"}

    def exported():
        for port in ports:
            with suppress(httpx.TransportError):
                text = httpx.get(
                    f"http://127.0.0.1:{port}/metrics", headers=token, trust_env=False, timeout=30
                ).text
                if found := re.search(r'(?m)^ray_tagserve_images_total\{.*model="z<i>.* (\S+)$', text):
                    return float(found[1])
        return None

    wait_until(lambda: exported() == counted, explain=exported)


def test_each_reply_has_an_id_and_its_timing(zoo):
    replies = [zoo.http.post(f"/predict/{tag}", content=png(0)) for tag in ("shapes", "shapes", "none")]
    assert len({reply.headers["x-request-id"] for reply in replies}) == 3
    assert all("total;dur=" in reply.headers["server-timing"] for reply in replies)
    for offered, kept in (("order-17", True), ("a b<c>", False)):
        assert (
            zoo.http.get("/healthz", headers={"x-request-id": offered}).headers["x-request-id"] == offered
        ) == kept


def test_a_preview_is_added_only_when_asked_for(zoo):
    def prediction(tag, query):
        return zoo.http.post(f"/predict/{tag}?{query}", content=png(3)).json()["predictions"][0]

    assert "preview" not in prediction("exported", "")
    for tag in ("exported", "planes"):
        preview = prediction(tag, "preview=true")["preview"]
        np.testing.assert_array_equal(opened(base64.b64decode(preview["image"])), pixels(3))
    assert (preview["shape"], preview["max"]) == ([1, 3, 16, 16], pixels(3).max())
