"""Which photos count in an accuracy, for `tagserve evaluate` and for the gate."""

import asyncio
import json

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner
from PIL import Image

from deployments.contract.errors import LoadError
from deployments.contract.settings import EvaluationSettings
from deployments.evaluation.asking import ScoredVersion
from deployments.evaluation.holdout import Holdout, Score, score
from deployments.evaluation.photos import Photos
from serve_app.cli import main
from serve_app.evaluation.report import render
from serve_app.evaluation.run import Evaluation
from serve_app.evaluation.targets import in_folder
from tests.support import models
from tests.support.inprocess import prepare_all


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its model always says 0, but TensorFlow fails on a black photo."""

    def network(x):
        mean = tf.reduce_mean(x, [1, 2, 3])[:, None]
        return {
            "y": tf.nn.softmax(
                tf.debugging.check_numerics(mean / mean, "black") * np.float32([[9] + [0] * 11])
            )
        }

    folder = tmp_path_factory.mktemp("models")
    settings = f"engine: tensorflow\nimage: {{scale: 0..1}}\noutput: {{labels: {list(range(12))}}}"
    models.export(folder / "m", network, settings, x=[None, 16, 16, 3])
    prepare_all(folder)
    return folder


def photos(folder, white=0, black=0, junk=0):
    (folder / "0").mkdir(parents=True)
    for at, level in enumerate([255] * white + [0] * black):
        Image.new("L", (16, 16), level).save(folder / f"0/{at}.png")
    for at in range(junk):
        (folder / f"0/junk{at}.png").write_bytes((folder / "0/0.png").read_bytes()[: 45 * (at % 2)])
    return folder


def evaluate(folder, holdout):
    arguments = ["evaluate", "m", holdout, "--models", folder, "--json", "--min-accuracy", 0.9]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    figures = json.loads(result.stdout)
    return result.exit_code, figures["accuracy"], figures["unusable"]


def gate(folder, holdout):
    async def judge():
        async with in_folder(str(folder), "m", None, None) as (new,):
            settings = EvaluationSettings(photos=str(holdout), min_accuracy=0.9)
            return await score(new, settings)

    return asyncio.run(judge())


def test_a_photo_on_which_the_engine_fails_is_a_wrong_answer(folder, tmp_path):
    holdout = photos(tmp_path, white=10, black=10, junk=2)
    assert evaluate(folder, holdout) == (4, 0.5, 2)
    assert gate(folder, holdout) == Score(0.5, 20)


def test_photos_that_are_mostly_no_images_pass_nothing(folder, tmp_path):
    assert evaluate(folder, photos(tmp_path / "few", white=10, junk=2)) == (0, 1, 2)
    assert evaluate(folder, photos(tmp_path / "most", white=2, junk=10)) == (4, 1, 10)
    with pytest.raises(LoadError, match="10 of the photos are no images"):
        gate(folder, tmp_path / "most")


def test_labels_that_are_the_class_numbers_settle_how_folders_are_read(folder, tmp_path):
    (holdout := photos(tmp_path, white=19)).joinpath("10").mkdir()
    (holdout / "10/a.png").write_bytes((holdout / "0/0.png").read_bytes())
    assert evaluate(folder, holdout) == (0, 0.95, 0)


def test_the_gate_counts_a_class_that_the_model_lacks_as_wrong_and_names_it(folder, tmp_path):
    (holdout := photos(tmp_path, white=3)).joinpath("hamster").mkdir()
    (holdout / "hamster/a.png").write_bytes((holdout / "0/0.png").read_bytes())
    found = gate(folder, holdout)
    assert found.accuracy == 0.75 and "match no class: hamster" in found.misfit


def test_the_photos_digest_follows_their_contents_and_labels_and_not_their_times(tmp_path):
    holdout = Holdout(EvaluationSettings(photos=str(photos(tmp_path, white=1, black=1)), max_drop=0))
    changes = [
        lambda: None,
        (tmp_path / "0/0.png").touch,
        lambda: (tmp_path / "0/0.png").write_bytes((tmp_path / "0/1.png").read_bytes()),
        lambda: (tmp_path / "0").rename(tmp_path / "1"),
        lambda: (tmp_path / "labels.csv").write_text("0.png,cat"),
    ]
    digests = []
    for change in changes:
        change()
        asyncio.run(holdout.look())
        digests.append(holdout.digest)
    assert digests[0] == digests[1] and len(set(digests)) == 4


def test_the_report_has_the_model_s_warnings_and_shows_each_photo_once(tmp_path):
    def version(number, index, *warnings):
        async def ask(images, top_k, threshold):
            order = (index, 1 - index)
            return [{"classes": [{"index": at, "label": str(at), "score": 0.5} for at in order]}] * len(
                images
            )

        return ScoredVersion(number, "classes", True, ask, warnings)

    async def report():
        versions = [version(2, 1, "Check `<b>`."), version(1, 0)]
        evaluation = Evaluation(versions, Photos(str(photos(tmp_path, white=3))))
        await evaluation.read_labels()
        await evaluation.run(lambda: None)
        assert [evaluation.counts[group] for group in ("broke", "wrong", "differ")] == [3, 3, 3]
        return render("m", evaluation)

    page = asyncio.run(report())
    assert page.count("<img ") == 3 and "Check <code>&lt;b&gt;</code>." in page
