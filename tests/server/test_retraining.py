"""The manual's loop: a weak model's photos are kept, labelled in a browser and trained on."""

import re

import keras
import numpy as np
from playwright.sync_api import expect

from serve_app import offline
from tests.server.test_manual import blocks, examples, run
from tests.support import captures, models
from tests.support.data import ROOT
from tests.support.images import encoded
from tests.support.inprocess import snapshot_of
from tests.support.servers import wait_until

PAGE = ROOT / "docs/retraining.md"
COLOURS = {"apple": (200, 40, 40), "lime": (60, 190, 50), "plum": (130, 40, 170)}


def fruit(name, seed):
    random = np.random.default_rng(seed)
    return encoded(
        np.uint8(random.normal(random.normal(COLOURS[name], 12), 20, (32, 32, 3)).clip(0, 255)), "JPEG"
    )


def write_weak_model(folder):
    """It takes plums for apples."""
    layers = keras.layers.Rescaling(1 / 255), keras.layers.GlobalAveragePooling2D()
    model = keras.Sequential([keras.Input((32, 32, 3)), *layers, keras.layers.Dense(3, "softmax")])
    model.set_weights([np.diag([1.0, 1.0, 0.3]), np.zeros(3)])
    models.save(model, folder / "1/model.keras")
    models.write(folder / "1/labels.txt", "\n".join(COLOURS))
    for name in COLOURS:
        (folder / "holdout" / name).mkdir(parents=True)
        for number in range(10):
            (folder / f"holdout/{name}/{number}.jpg").write_bytes(fruit(name, number))


def test_once_round_the_loop_gives_a_better_model(changing, page, tmp_path):
    home, kept, model = changing.models.parent, tmp_path / "kept/fruit", changing.client["fruit"]
    write_weak_model(tmp_path / "new")
    models.write(
        tmp_path / "new/model.yaml", blocks(PAGE, "yaml")[0][1].replace("/data/captures", str(kept.parent))
    )
    snapshot_of(offline.find_source(str(tmp_path / "new")))
    (tmp_path / "new").rename(changing.models / "fruit")
    changing.wait_for("fruit", (1, "ready"))

    def accuracy():
        fresh = [(name, fruit(name, seed)) for name in COLOURS for seed in range(500, 520)]
        answers = model.predict_many(
            [image for _, image in fresh], version=changing.model("fruit")["version"]
        )
        return np.mean([each.label == name for each, (name, _) in zip(answers, fresh, strict=True)])

    before = accuracy()
    traffic = {fruit(name, seed): name for seed in range(9, 20) for name in COLOURS}  # seed 9 is the gate's
    answers = dict(zip(map(captures.id_of, traffic), model.predict_many(traffic), strict=True))
    truth = {captures.id_of(image): name for image, name in traffic.items()}
    wait_until(lambda: len(captures.records(kept)) == len(traffic))

    page.goto(f"{changing.url}/review?tag=fruit")
    expect(page.locator("#grid li")).to_have_count(len(traffic))
    for _ in traffic:
        id = page.locator("#grid li:focus").get_attribute("data-id")
        page.keyboard.press(
            "a" if answers[id].label == truth[id] else str(1 + list(COLOURS).index(truth[id]))
        )
    expect(page.locator("#grid .labelled")).to_have_count(len(traffic))
    assert captures.labels(kept) == truth and not page.errors

    (home / "plum.jpg").write_bytes(fruit("plum", 99))
    said = [
        run(program, code.replace("/data/captures", str(kept.parent)), changing, home)
        for program, code in examples(PAGE)
    ]
    assert re.search(r"Exported 31 images.*3 among the gate's photos", said[1])
    about = changing.model("fruit")
    assert about["version"] == 2 and about["evaluation"]["passed"] and before < 0.7 and accuracy() > 0.95
