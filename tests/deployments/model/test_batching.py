"""Batching never changes an answer."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from deployments.engines.base import EngineBroken
from deployments.model import batch_limits
from tests.support import models
from tests.support.images import pixels, png
from tests.support.inprocess import Loaded

SHAPE = [None, 8, 8, 3]


def mean(x):
    return tf.reduce_mean(x, [1, 2, 3])


def row_means(seeds):
    return [pixels(seed, 8, 8).mean() / 255 for seed in seeds]


def answers_together(loaded, seeds=range(5)):
    answers = loaded.together([loaded.item(png(seed, 8, 8), raw=True) for seed in seeds])
    return [each.predictions[0]["outputs"]["y"].item() for each in answers], {
        each.batch_rows for each in answers
    }


def test_independent_rows_share_a_batch(tmp_path):
    values, sizes = answers_together(Loaded(models.export(tmp_path, lambda x: {"y": mean(x)}, x=SHAPE)))
    assert values == pytest.approx(row_means(range(5)), abs=1e-5) and sizes == {5}


@pytest.mark.parametrize(
    ("why", "shape", "network"),
    [
        ("has no batch axis", SHAPE, lambda x: {"y": tf.reduce_mean(x)}),
        ("has no batch axis", SHAPE, lambda x: {"y": mean(x), "anchors": tf.zeros([3, 4])}),
        ("has no batch axis", [8, 8, 3], lambda x: {"y": tf.reduce_mean(x)}),
        ("changes its answers", SHAPE, lambda x: {"y": 2 * mean(x) - tf.reduce_mean(x)}),
        ("changes its answers", SHAPE, lambda x: {"y": tf.reverse(mean(x), [0])}),
        ("fixed at 1", [1, 8, 8, 3], lambda x: {"y": mean(x)}),
        ("fixed at 1", SHAPE, lambda x: {"y": mean(tf.reshape(x, [1, 8, 8, 3]))}),
        ("fixed at 4", [4, 8, 8, 3], lambda x: {"y": mean(x)}),
        ("fixed at 4", SHAPE, lambda x: {"y": mean(tf.reshape(x, [4, 8, 8, 3]))}),
    ],
)
def test_models_that_batching_would_break_run_unbatched(tmp_path, why, shape, network):
    loaded = Loaded(models.export(tmp_path, network, x=shape))
    values, sizes = answers_together(loaded)
    assert why in loaded.signature.why_unbatched
    assert values == pytest.approx(row_means(range(5)), abs=1e-5) and sizes == {1}


@pytest.mark.parametrize("batch", [None, 1, 4])
def test_more_rows_than_a_batch_holds_come_back_in_order(tmp_path, batch):
    path = models.export(tmp_path, lambda x: {"y": mean(x)}, "batch: {max_size: 3}", x=[batch, 8, 8, 3])
    rows = np.float32([pixels(seed, 8, 8) for seed in range(10)]) / 255
    assert Loaded(path).raw({"x": rows}) == pytest.approx(row_means(range(10)), abs=1e-5)


def test_only_rows_of_one_shape_share_a_batch(tmp_path):
    loaded = Loaded(models.export(tmp_path, lambda x: {"y": mean(x)}, x=[None, None, None, 3]))
    sizes = [(8, 8), (9, 8), (8, 8), (8, 9)]
    answers = loaded.together([loaded.item(png(seed, *size), raw=True) for seed, size in enumerate(sizes)])
    assert [each.batch_rows for each in answers] == [2, 1, 2, 1]
    expected = [pixels(seed, *size).mean() / 255 for seed, size in enumerate(sizes)]
    assert [each.predictions[0]["outputs"]["y"] for each in answers] == pytest.approx(expected, abs=1e-5)


def test_a_model_with_state_is_untouched_by_probes_and_warm_up(tmp_path):
    loaded = Loaded(models.counter(tmp_path), select=True)
    assert (
        loaded.manifest.stateful and loaded.choice.engine == "tensorflow" and not loaded.signature.batchable
    )
    assert [loaded.raw(png(0)) for _ in range(3)] == [1, 2, 3]


def test_a_model_that_answers_at_random_says_so(tmp_path):
    loaded = Loaded(
        models.export(tmp_path, lambda x: {"y": mean(x) + tf.random.uniform([])}, x=SHAPE), select=True
    )
    assert "at random" in loaded.warnings and loaded.choice.engine == "tensorflow"


def test_outputs_whose_size_depends_on_the_image_are_never_batched(tmp_path):
    def found(x):
        return {"y": tf.zeros([tf.shape(x)[0], tf.shape(tf.where(x > 2))[0]])}

    loaded = Loaded(models.export(tmp_path, found, x=SHAPE), select=True)
    assert "depends on the image" in loaded.signature.why_unbatched and loaded.choice.engine == "tensorflow"


def test_running_out_of_memory_halves_the_batch_of_that_shape_for_a_while(tmp_path, monkeypatch):
    loaded = Loaded(models.export(tmp_path, lambda x: {"y": mean(x)}, x=SHAPE))
    engine, tried, room = loaded.executor, [], [3]
    run = engine.run

    def on_a_small_card(signature, inputs, pixels=False):
        tried.append(len(inputs["x"]))
        if tried[-1] > room[0]:
            raise MemoryError
        return run(signature, inputs, pixels)

    monkeypatch.setattr(engine, "run", on_a_small_card)
    for expected in ([8, 4, 2, 2, 2, 2], [2, 2, 2, 2]):
        tried.clear()
        assert answers_together(loaded, range(8))[0] == pytest.approx(row_means(range(8)), abs=1e-5)
        assert tried == expected
    later, room[0] = time.monotonic() + 61, 8
    monkeypatch.setattr(batch_limits, "time", SimpleNamespace(monotonic=lambda: later))
    assert answers_together(loaded, range(8))[1] == {8}
    room[0] = 0
    assert loaded.together([loaded.item(png(0))])[0].code == "too_large"
    with pytest.raises(EngineBroken):  # since not even its probe fits any more
        loaded.together([loaded.item(png(0)) for _ in range(2)])


def test_work_past_its_deadline_is_not_run(tmp_path):
    loaded = Loaded(models.counter(tmp_path))
    late, timely = loaded.item(png(0), raw=True), loaded.item(png(0), raw=True)
    late.seconds_left = 0
    dropped, answered = loaded.together([late, timely])
    assert dropped.code == "deadline_exceeded" and answered.predictions[0]["outputs"]["count"] == 1
