"""Live accuracy is the accuracy on all traffic, whichever images people chose to label."""

import numpy as np
import pytest

from deployments.captures.accuracy import live_accuracy
from deployments.captures.records import Answer, Capture, Label, Sighting


def capture(number, reasons=("sample",), label=None, by="review", version=1, repeats=1):
    sighting = Sighting("1", "q", reasons, Answer(version, "r", "d", "cat", 0.5))
    files = {f"{at}.json": sighting for at in range(repeats)} | {"a.png": None}
    given = {"label.json": Label("2", by, None if label == "discard" else label)} if label else {}
    return Capture.of(str(number), files | given)


def test_it_is_wilson_s_interval_on_the_labelled_part_of_each_version_s_sample():
    counted = [capture(at, label="cat" if at < 81 else "dog", repeats=1 + at % 3) for at in range(263)]
    others = [
        capture("unlabelled"),
        capture("junk", label="discard"),
        capture("unsure", ("unsure",), "dog"),
        capture("complaint", label="dog", by="caller"),
        capture("newer", label="cat", version=2),
    ]
    figures = live_accuracy(counted + others)
    # The first example of Newcombe's "Two-sided confidence intervals for the single proportion".
    assert figures[1, "d"]["review"]["interval"] == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert figures[1, "d"]["review"]["photos"] == 263 and figures[1, "d"]["sampled"] == 265
    assert figures[1, "d"]["caller"]["accuracy"] == 0 and figures[2, "d"]["review"]["accuracy"] == 1


def test_labelling_mostly_the_unsure_images_does_not_bias_it():
    random, held = np.random.default_rng(0), []

    def sample(sure_labelled):
        for at in range(400):
            is_unsure = random.random() < 0.3
            label = "cat" if random.random() < (0.4 if is_unsure else 0.9) else "dog"
            is_labelled = is_unsure or random.random() < sure_labelled
            yield capture(at, ("unsure", "sample") if is_unsure else ("sample",), is_labelled and label)

    for _ in range(200):
        low, high = live_accuracy(sample(0.15))[1, "d"]["review"]["interval"]
        held.append(low <= 0.3 * 0.4 + 0.7 * 0.9 <= high)
    assert np.mean(held) >= 0.93 and high - low < 0.25
    assert live_accuracy(sample(0))[1, "d"]["review"] is None
