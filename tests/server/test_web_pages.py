"""Calling the server from somebody else's web page, in Chromium."""

import base64
import re

import pytest

from tests.support.data import ROOT
from tests.support.guarded import KEY, ORIGIN
from tests.support.images import pixels, png

CANVAS = """
const canvas = Object.assign(document.createElement("canvas"), {width: 16, height: 16});
Object.assign(canvas.getContext("2d"), {fillStyle: "#333"}).fillRect(0, 0, 16, 16);
const file = await new Promise(done => canvas.toBlob(done));
const form = new FormData();
form.append("image", canvas.toDataURL());
"""
ANSWER = 1 + 0x33 / 255


@pytest.fixture
def visitor(page):
    page.route(ORIGIN, lambda route: route.fulfill(body="<p>A page", content_type="text/html"))
    page.context.grant_permissions(["local-network-access"])
    page.goto(ORIGIN)
    page.unroute(ORIGIN)  # or Playwright itself would answer the browser's questions about CORS
    return page


def test_the_manual_s_lines_and_each_body_work_with_credentials(guarded, visitor):
    (lines,) = re.findall(r"(?s)```js\n(.*?)```", (ROOT / "docs/apis.md").read_text())
    lines = lines.replace("http://localhost:8501/predict/animals", f"{guarded.url}/predict/m")
    for body in ("file", "canvas.toDataURL()", "form", "new URLSearchParams(form)"):
        sending = lines.replace("body: file", f"credentials: 'include', body: {body}")
        answer = visitor.evaluate(f"async key => {{ {CANVAS} {sending}; return answer }}", KEY)
        assert answer["predictions"][0]["outputs"]["output_0"][0] == pytest.approx(ANSWER, abs=1e-4), body
    with pytest.raises(Exception, match="key"):
        visitor.evaluate(f"async key => {{ {CANVAS} {lines} }}", "wrong")


def test_data_urls_as_other_tools_send_them(guarded):
    url = "data:image/png;base64," + base64.b64encode(png(1)).decode()
    assert "+" in url
    for body in (f"{url}\n", f"raw=true&image={url}"):
        (prediction,) = guarded.http.post("/predict/m", content=body).json()["predictions"]
        assert prediction["outputs"]["output_0"][0] == pytest.approx(1 + pixels(1).mean() / 255, abs=1e-4)
    for body in ("data:,", "data:image/png;base64,é"):  # the first is what an empty canvas gives
        assert guarded.http.post("/predict/m", content=body).json()["error"]["code"] == "bad_image"


def test_with_no_key_another_site_s_page_can_neither_call_nor_rebind(zoo, visitor):
    call = f"async () => {{ {CANVAS} await fetch('{zoo.url}/predict/shapes', {{method: 'POST', mode: 'no-cors', body: file}}) }}"
    with visitor.expect_response("**/predict/shapes") as reply:
        visitor.evaluate(call)
    assert reply.value.status == 403
    rebound = zoo.http.get("/models", headers={"host": f"other.example:{zoo.port}"})
    assert rebound.status_code == 403 and "--cors-origin" in rebound.json()["error"]["message"]


def test_a_key_lets_in_any_site(guarded):
    headers = {"host": "other.example", "origin": "https://third.example"}
    assert guarded.http.post("/predict/m", content=png(0), headers=headers).is_success
