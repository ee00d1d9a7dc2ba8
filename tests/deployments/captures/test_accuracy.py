"""Live accuracy is the accuracy on all traffic, whichever images people chose to label."""

import numpy as np
import pytest

from deployments.captures.accuracy import live_accuracy
from deployments.captures.records import Answer, Capture, Label, Sighting


def capture(number, reasons=("sample",), label=None, by="review", version=1, repeats=1, time="1"):
    sighting = Sighting(time, "q", reasons, Answer(version, "r", "d", "cat", 0.5))
    files = {f"{at}.json": sighting for at in range(repeats)} | {"a.png": None}
    given = {"label.json": Label("2", by, None if label == "discard" else label)} if label else {}
    return Capture.of(str(number), files | given)


def test_it_is_wilson_s_interval_on_the_labelled_part_of_each_version_s_sample():
    counted = [capture(at, label="cat" if at < 81 else "dog", repeats=1 + at % 3) for at in range(263)]
    others = [
        capture("unlabelled"),
        capture("junk", label="discard"),
        capture("unsure", ("unsure",), "dog"),
        capture("newer", label="cat", version=2),
    ]
    figures = live_accuracy(counted + others, "")
    # The first example of Newcombe's "Two-sided confidence intervals for the single proportion".
    assert figures[1, "d"]["interval"] == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert (figures[1, "d"]["photos"], figures[1, "d"]["sampled"]) == (263, 264)
    assert figures[2, "d"]["accuracy"] == 1


@pytest.mark.parametrize(("complaints", "evicted"), [(0, 0), (0.5, 0), (0, 320), (0.5, 390)])
def test_no_habit_of_labelling_biases_it_and_nor_does_making_room(complaints, evicted):
    """Review labels every unsure image and few others. Callers report only mistakes."""
    random, held = np.random.default_rng(0), []

    def sample(sure_labelled):
        for at in range(400):
            is_unsure = random.random() < 0.3
            label = "cat" if random.random() < (0.4 if is_unsure else 0.9) else "dog"
            by = "caller" if label == "dog" and random.random() < complaints else "review"
            is_labelled = is_unsure or by == "caller" or random.random() < sure_labelled
            if is_labelled or at >= evicted:
                reasons = ("unsure", "sample") if is_unsure else ("sample",)
                yield capture(at, reasons, is_labelled and label, by, time="0" if at < evicted else "1")

    for _ in range(200):
        low, high = live_accuracy(sample(0.15), "0")[1, "d"]["interval"]
        held.append(low <= 0.3 * 0.4 + 0.7 * 0.9 <= high)
    assert np.mean(held) >= 0.93 and high - low < (0.6 if evicted > 350 else 0.25)
    assert live_accuracy(sample(0), "0")[1, "d"]["accuracy"] is None
