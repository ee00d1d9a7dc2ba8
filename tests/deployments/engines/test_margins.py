"""Margins and the estimate of what they keep, on made-up scores whose truth is known."""

import numpy as np
import pytest

from deployments.contract.manifest import Readout
from deployments.engines.base import Unsuitable
from deployments.engines.margins import against_exact, choose_margins, gaps, log_scores

PHOTOS = np.repeat(np.arange(100), 12)


def scores(random, photos, *noises):
    """Exact scores, and a quick form for each noise. A photo's views are alike, and so are their errors."""

    def alike(shared, own):
        return random.normal(0, shared, (photos, 10)).repeat(12, 0) + random.normal(0, own, (12 * photos, 10))

    exact = alike(4, 1)
    return exact, [exact + alike(noise / 2, noise) for noise in noises]


def kept(exact, forms, margins):
    """The part of the rows that end with the exact top class."""
    answers = exact
    for form, margin in reversed(list(zip(forms, margins, strict=True))):
        answers = np.where(np.diff(np.sort(form)[:, -2:]) >= margin, form, answers)
    return np.mean(answers.argmax(axis=1) == exact.argmax(axis=1))


@pytest.mark.parametrize("noises", [[0.05], [0.3], [1], [0.3, 0.03]])
def test_margins_from_100_photos_keep_the_promise_on_others_and_the_estimate_is_fair(noises):
    random, told, true = np.random.default_rng(0), [], []
    others = scores(random, 5000, *noises)
    for _ in range(40):
        exact, forms = scores(random, 100, *noises)
        margins = choose_margins([against_exact(each, exact) for each in forms], PHOTOS)
        told.append(margins.agreement)
        true.append(kept(*others, margins.values))
    assert np.quantile(true, 0.1) > 0.995 > kept(*others, [0] * len(noises))
    assert np.mean(told) == pytest.approx(np.mean(true), abs=0.0015)
    assert margins.reached[0] == 1 > margins.reached[1] >= margins.reached[-1]


def test_a_photo_that_no_other_foretells_lowers_the_estimate():
    exact = np.stack([np.linspace(1, 20, 1200), np.zeros(1200)], axis=1)
    quick = np.where((PHOTOS == 50)[:, None], -exact, np.add(exact, [0.1, 0]))
    assert choose_margins([against_exact(quick, exact)], PHOTOS).agreement == 0.99


def test_easy_photos_still_give_a_margin_that_errors_on_clear_calls_do_not_widen():
    quick = np.stack([own := np.linspace(1, 20, 1200), np.zeros(1200)], axis=1)
    exact = quick + np.where(own > 15, 5, 0.1)[:, None] * [1, 0]
    margins = choose_margins([against_exact(quick, exact)], PHOTOS)
    assert (*margins.values, margins.agreement, *margins.reached) == pytest.approx((0.1, 1, 1, 0))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_score_that_is_no_number_rules_a_form_out_and_is_later_a_close_call(bad):
    exact, (quick,) = scores(np.random.default_rng(0), 1, 0.1)
    quick[7, 0] = bad
    with pytest.raises(Unsuitable, match="not numbers"):
        against_exact(quick, exact)
    assert np.flatnonzero(gaps(quick) == 0).tolist() == [7]


def test_one_sigmoid_is_a_close_call_at_its_threshold():
    logarithms = log_scores(np.array([[0.7], [0.8], [0.9]]), Readout(kind="classes", threshold=0.8))
    assert np.sign(np.diff(logarithms).round(6)).ravel().tolist() == [-1, 0, 1]
