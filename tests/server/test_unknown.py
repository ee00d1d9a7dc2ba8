"""A server follows the code beside a model, and asks while that leaves a doubt."""

import shutil

import numpy as np

from tests.support import models, toy
from tests.support.images import pixels, png
from tests.support.servers import wait_until
from tests.support.training_code import GENERATOR, notebook, script

WEBCAM = script("model.predict(cv2.imread(path))")


def test_code_beside_a_model_raises_a_question_and_settles_it(changing):
    folder, server = changing.models / "asks", changing

    def status(tag):
        return server.http.post(f"/predict/{tag}", content=png(1)).status_code

    models.write(folder / "1/app.py", WEBCAM)
    toy.write(folder / "1", 1)
    models.write(pipeline := server.models / "needs.yaml", "steps: [{model: asks}]")
    wait_until(lambda: status("asks") == status("needs") == 409)
    assert "asks/1/model.yaml: `image: {scale: 0..1, color: rgb}` or" in server.model("needs")["question"]

    (folder / "1/app.py").unlink()
    models.write(folder / "1/train.ipynb", notebook(GENERATOR.replace("1. / 255", "2 / 255")))
    wait_until(lambda: status("asks") == status("needs") == 200)
    answer = server.client["asks"].predict(png(1)).outputs["output_0"]
    np.testing.assert_allclose(answer, 1 + pixels(1).mean() * 2 / 255, atol=1e-5)

    def places():
        found = server.model("asks")["preprocessing"]["findings"]
        return [(each["file"], each["cell"], each["line"]) for each in found if each["topic"] == "scale"]

    assert places() == [("train.ipynb", 1, 2)]
    revision = server.model("asks")["revision"]
    models.write(folder / "1/train.ipynb", notebook("1", GENERATOR.replace("1. / 255", "2 / 255")))
    wait_until(lambda: places() == [("train.ipynb", 2, 2)])
    assert server.model("asks")["revision"] == revision

    # A new version that would have to ask gets no traffic.
    models.write(folder / "2/app.py", WEBCAM)
    toy.write(folder / "2", 2)
    wait_until(lambda: "asks/2/model.yaml" in (server.model("asks")["versions"][0]["objection"] or ""))
    assert server.client["asks"].predict(png(1)).version == 1
    pipeline.unlink()
    shutil.rmtree(folder)
