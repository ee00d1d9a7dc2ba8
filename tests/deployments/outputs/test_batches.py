"""A batch's classes are read together, and each item still gets what it asked for."""

import numpy as np
import tensorflow as tf

from deployments.contract.manifest import Readout
from deployments.outputs.classes import read_classes
from tests.support import models
from tests.support.inprocess import Loaded


def test_rows_are_ranked_as_a_sort_would_rank_them_with_ties_in_class_order():
    scores = np.random.default_rng(0).integers(0, 6, (50, 9)).astype(np.float32) / np.float32(10)
    for top_k, threshold in ((1, None), (4, None), (20, None), (4, 0.4)):
        got = read_classes(scores, Readout(threshold=threshold), top_k)
        for classes, row in zip(got, scores.astype(float).round(1).tolist(), strict=True):
            best = sorted(enumerate(row), key=lambda each: -each[1])[:top_k]
            expected = [each for each in best if each[1] >= (threshold or 0)]
            assert [(each["index"], each["score"]) for each in classes] == expected


def test_items_that_ask_differently_or_fail_share_a_batch(tmp_path):
    def chances(x):
        return {"y": tf.nn.softmax(tf.math.log(x * x))}

    loaded = Loaded(models.export(tmp_path, chances, "output: {kind: classes}", x=[None, 3]))
    rows = np.float32([[1, 2, 3], [3, 1, 2], [2, 3, 1], [1, 3, 2]])
    items = [
        loaded.item({"x": rows[:1]}, raw=True),
        loaded.item({"x": rows[1:3]}, top_k=2),
        loaded.item({"x": rows[3:]}, top_k=3),
        loaded.item({"x": rows[:1]}, top_k=2),
    ]
    for bad in ([], [loaded.item({"x": rows[:1] * np.nan}, top_k=2)]):
        raw, *ranked = (outcomes := loaded.together(items + bad))[:4]
        assert raw.batch_rows == 5 + len(bad) and [each.code for each in outcomes[4:]] == [
            "model_error"
        ] * len(bad)
        np.testing.assert_allclose(raw.predictions[0]["outputs"]["y"], [[1 / 14, 4 / 14, 9 / 14]], atol=1e-6)
        indices = [[[one["index"] for one in row["classes"]] for row in each.predictions] for each in ranked]
        assert indices == [[[0, 2], [1, 0]], [[1, 2, 0]], [[2, 1]]]
        assert [label for label, _ in ranked[0].best] == ["0", "1"]
