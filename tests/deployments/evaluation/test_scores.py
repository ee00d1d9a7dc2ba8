import numpy as np
import pytest

from deployments.contract.errors import TagserveError
from deployments.contract.verdict import Verdict
from deployments.evaluation.agreement import agree
from deployments.evaluation.scores import Scores, difference_interval
from deployments.outputs.png import mask_as_png


def test_text_is_scored_by_lines_and_by_characters():
    scores = Scores({"a": "kitten", "b": "café", "c": "xy"}.get, None)
    answers = {"a": {"text": "sitting"}, "b": {"text": "cafe\u0301"}, "c": TagserveError("model_error", "")}
    assert [scores.add(*each) for each in answers.items()] == [False, True, False]
    assert scores.figures() == {"accuracy": 1 / 3, "character_error_rate": (3 + 0 + 2) / 12}


@pytest.mark.parametrize(("photos", "fixes", "breaks"), [(50, 0.1, 0.04), (1000, 0.02, 0.03)])
def test_the_interval_holds_the_true_difference_95_times_in_100(photos, fixes, breaks):
    runs = np.random.default_rng(0).multinomial(photos, [fixes, breaks, 1 - fixes - breaks], 4000)
    intervals = [difference_interval(fixed, broke, photos) for fixed, broke, _ in runs]
    assert 0.935 < np.mean([low <= fixes - breaks <= high for low, high in intervals]) < 0.975


def boxes(*lefts, label="cat", **more):
    return {"boxes": [{"x1": x, "y1": 0, "x2": x + 10, "y2": 10, "label": label, **more} for x in lefts]}


def mask(changed):
    return {"mask": mask_as_png(np.uint8(np.arange(400) < changed).reshape(20, 20))}


def best(label):
    return {"classes": [{"label": label}]}


@pytest.mark.parametrize(
    ("one", "same", "other"),
    [
        (best("sea lion"), best("Sea_Lion"), {"classes": []}),
        (best("A"), best("A"), best("a")),
        ({"text": "ab", "confidence": 1}, {"text": "ab", "confidence": 0.2}, {"text": "Ab"}),
        (boxes(0, 50), boxes(51, 2), boxes(0, 56)),
        (boxes(0), boxes(1), boxes(0, label="dog")),
        (boxes(0), boxes(1), boxes(0, 1)),
        (
            boxes(0, models={"m": best("ab")}),
            boxes(1, models={"m": best("ab")}),
            boxes(0, models={"m": best("c")}),
        ),
        (mask(0), mask(3), mask(9)),
        ({"outputs": {"a": [1.0, None]}}, {"outputs": {"a": [1.0, None]}}, {"outputs": {"a": [1.0, 2.0]}}),
        (
            {"outputs": {"a": [1.0, 0]}},
            {"outputs": {"b": np.float32([1, 0.01])}},
            {"outputs": {"a": [1, 0.2]}},
        ),
        ({"boxes": 3, "classes": "x"}, {"boxes": 3, "classes": "x"}, {"boxes": 4, "classes": "x"}),
    ],
)
def test_what_counts_as_the_same_answer(one, same, other):
    assert agree(one, same) and not agree(one, other)


@pytest.mark.parametrize(
    ("accuracy", "baseline", "passes"),
    [(0.9, None, True), (0.89, None, False), (0.93, 0.94, True), (0.929, 0.94, False)],
)
def test_a_verdict_s_bounds_are_inclusive(accuracy, baseline, passes):
    figures = {"accuracy": accuracy, "baseline_accuracy": baseline, "min_accuracy": 0.9, "max_drop": 0.01}
    assert Verdict(digest="0", version=2, passed=False, **figures).judged().passed == passes
