"""What a real server keeps, takes as feedback, and lets people see."""

import asyncio
from functools import partial

import numpy as np
import pytest

from deployments.contract.errors import TagserveError
from serve_app import AsyncClient
from tests.support import captures, yolo
from tests.support.captures import id_of
from tests.support.echo import Echo
from tests.support.guarded import ADMIN_KEY
from tests.support.images import encoded, opened, pixels, png
from tests.support.pipelines import draw_line, draw_page
from tests.support.servers import wait_until


def sighted(folder, count, image=None):
    """Waits for that many records."""
    wait_until(lambda: len(captures.records(folder, image)) >= count)
    found = captures.records(folder, image)
    assert len(found) == count
    return found


def test_every_protocol_s_image_is_kept_once_with_the_model_s_own_answer(zoo, zoo_models, keeping):
    kept, image = keeping("shapes.yaml", "shapes", below=1), png(0)
    scores = np.asarray(zoo_models.shapes(pixels(0)[None] / 127.5 - 1))[0]
    zoo.client["shapes"].predict(png(1), version=1)
    assert not any(isinstance(each, Exception) for each in zoo.ask_each_protocol("shapes", image).values())
    reply = zoo.http.post("/predict/shapes?threshold=0.999", content=image, headers={"x-request-id": "mine"})
    assert reply.json()["predictions"] == [{"classes": []}]
    found = sighted(kept, 7)
    assert [path.read_bytes() for path in captures.images(kept)] == [image]
    assert found[-1]["request_id"] == "mine"
    for each in found:
        served = each["served"]
        assert (served["version"], served["revision"]) == (1, zoo.model("shapes")["revision"])
        assert served["label"] == ["a", "b", "c", "<d>"][scores.argmax()] and each["reasons"] == ["unsure"]
        assert (
            served["score"] == pytest.approx(scores.max(), abs=1e-4)
            and len(served["prediction"]["classes"]) == 4
        )

    rows = np.stack([pixels(2), pixels(3)])
    assert zoo.http.post(
        "/v1/models/shapes:predict", json={"instances": (rows / 127.5 - 1).tolist()}
    ).is_success
    sighted(kept, 9)
    pictures = {opened(path.read_bytes()).tobytes() for path in captures.images(kept)}
    assert pictures == {pixels(seed).tobytes() for seed in (0, 2, 3)}
    wait_until(lambda: zoo.metric("captured_images_total", model="shapes", outcome="kept") >= 9)


def test_a_pipeline_s_models_keep_their_own_images_and_one_request_id_deletes_them_all(zoo, keeping):
    lines, letters = (keeping(f"{tag}/model.yaml", tag, sample=1) for tag in ("lines", "letters"))
    (picture, text), other = draw_page(3), encoded(draw_line("rgb"))
    zoo.client["letters"].feedback(other, "rgb")

    def ask():
        """The pipeline has a table of its own, which may come a moment later."""
        reply = zoo.http.post("/predict/page", content=encoded(picture))
        return captures.records(lines) and reply.headers["x-request-id"]

    request_id = wait_until(ask)
    wait_until(lambda: sum(each["request_id"] == request_id for each in captures.records(letters)) == 3)
    assert {each["served"]["label"] for each in captures.records(letters)[1:]} == set(text.split())
    for crop in captures.images(letters, "unlabelled"):
        read = captures.records(letters, crop.read_bytes())[0]["served"]["label"]
        assert zoo.client["letters"].predict(crop, version=1).text == read
    boxes = captures.records(lines)[0]["served"]["prediction"]["boxes"]
    assert boxes == zoo.client["lines"].predict(picture, version=1).data["boxes"]

    delete = partial(zoo.http.delete, f"/captures?request_id={request_id}", headers={"x-api-key": ADMIN_KEY})
    assert delete().json() == {"deleted": {"letters": 3, "lines": 1}}
    assert not list(lines.glob("*/*")) and len(list(letters.glob("*/*"))) == 2
    assert delete().status_code == 404


def test_a_folder_that_can_t_be_used_is_reported_and_keeps_no_other_tag_from_deleting(zoo, keeping):
    keeping("letters/model.yaml", "letters", sample=1, to="/dev/null")
    kept = keeping("shapes.yaml", "shapes", sample=1)
    assert zoo.client["letters"].predict(draw_line("rgb")).text == "rgb"
    assert "can't be used" in wait_until(lambda: zoo.model("letters")["capture"]["problem"])
    captures.sight(kept, png(0))
    reply = zoo.http.delete("/captures?request_id=q", headers={"x-api-key": ADMIN_KEY})
    assert reply.status_code == 503 and "`capture.to` of letters" in reply.text and not captures.images(kept)


def test_a_detector_s_boxes_are_in_the_photo_s_pixels_even_for_raw_callers(zoo, keeping):
    kept, photo = keeping("pose/model.yaml", "pose", sample=1), encoded(yolo.scene(128, 96, (20, 30, 80, 70)))
    zoo.client["pose"].predict(photo, raw=True)
    (box,) = sighted(kept, 1, photo)[0]["served"]["prediction"]["boxes"]
    assert [box[key] for key in ("x1", "y1", "x2", "y2")] == pytest.approx([20, 30, 80, 70], abs=3)
    with pytest.raises(TagserveError, match="answers with `boxes`"):
        zoo.client["pose"].feedback(photo, "berry")


def test_feedback_is_checked_marked_and_refused_once_labels_fill_the_limit(zoo, keeping):
    async def later():
        async with AsyncClient(zoo.url) as client:
            return await client["shapes"].feedback(png(1), 3)

    model = zoo.client["shapes"]
    with pytest.raises(TagserveError, match="shapes keeps no images"):
        model.feedback(png(0), "a")
    kept = keeping("shapes.yaml", "shapes", sample=1, max_mb=7 / 256)
    refused = [(png(0), "e", "has no class 'e'"), (png(0)[:99], "a", "damaged"), (png(0), "a\nb", "one line")]
    refused.append((png(0), None, "The label is None"))
    for image, label, why in refused:
        with pytest.raises(TagserveError, match=why):
            model.feedback(image, label)
    assert zoo.http.post("/feedback/shapes", content=png(0)).json()["error"]["message"].startswith("label: ")
    model.predict_many(map(png, range(10, 20)))
    ids = [model.feedback(png(0), " B "), asyncio.run(later()), model.feedback(png(2), "e", new_class=True)]
    assert ids == [id_of(png(seed)) for seed in range(3)] and model.feedback(png(3), "a")
    with pytest.raises(TagserveError, match="labelled images of shapes fill") as full:
        model.feedback(png(4), "a")
    wait_until(lambda: not list(kept.glob("unlabelled/*")))
    assert [(each["by"], each["label"]) for each in captures.records(kept)] == [
        ("caller", label) for label in ("b", "<d>", "e", "a")
    ]
    assert full.value.code == "storage_full"
    assert "so new ones are soon deleted" in wait_until(lambda: zoo.model("shapes")["capture"]["problem"])


@pytest.mark.parametrize(
    ("options", "variables", "headers", "status"),
    [
        ({}, {}, {}, 404),
        ({}, {}, {"x_forwarded_for": "10.1.1.1"}, 403),
        ({"anonymous": True}, {}, {}, 403),
        ({"cors_origin": "https://app.example"}, {}, {}, 403),
        ({}, {"TAGSERVE_API_KEY": "k"}, {"x_api_key": "k"}, 403),
        ({}, {"TAGSERVE_ADMIN_KEY": "a"}, {}, 401),
        ({"anonymous": True}, {"TAGSERVE_ADMIN_KEY": "a"}, {"x_api_key": "a"}, 404),
    ],
)
def test_only_the_admin_key_reviews_where_others_can_call(monkeypatch, options, variables, headers, status):
    """Only a caller who got in learns that there is no such route."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Echo(**options).post("/captures/float32/none", b"{}", **headers)[0] == status


def test_an_api_key_opens_no_route_of_review(guarded, page):
    routes = (
        ("GET", "/m"),
        ("GET", "/m/a"),
        ("POST", "/m/labels"),
        ("DELETE", "/m?ids=a"),
        ("DELETE", "?request_id=a"),
    )
    assert {guarded.http.request(method, f"/captures{path}").status_code for method, path in routes} == {403}
    page.goto(f"{guarded.url}/review?tag=m")
    page.get_by_label("Admin key").fill(ADMIN_KEY)
    page.keyboard.press("Enter")
    page.get_by_text("m keeps no images").wait_for()
