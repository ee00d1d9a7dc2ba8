"""When evidence makes a scale or a colour order known."""

import pytest

from deployments.contract.findings import Finding
from deployments.prepare.scaling.decision import decide_color, decide_scale
from deployments.prepare.scaling.evidence import Behaviour

SMALL, LARGE, CENTRED = USUAL = [{"scale": each} for each in ("0..1", "0..255", "-1..1")]
RGB, BGR = {"color": "rgb"}, {"color": "bgr"}


def findings(topic, **by_role):
    return [Finding(topic=topic, role=role, settings=each) for role, said in by_role.items() for each in said]


@pytest.mark.parametrize(
    ("code", "model", "known"),
    [
        ({}, {}, None),
        ({}, {"ruled_out": [SMALL, CENTRED]}, None),
        ({"application": [SMALL]}, {}, None),
        ({"training": [SMALL]}, {}, SMALL),
        ({"training": [SMALL]}, {"ruled_out": [SMALL]}, None),
        ({"training": [SMALL, CENTRED]}, {}, None),
        ({"training": [SMALL, {}]}, {}, None),
        ({"training": [SMALL], "application": [CENTRED]}, {}, None),
        ({"training": [SMALL], "application": [LARGE]}, {"ruled_out": [LARGE]}, SMALL),
        (
            {"training": [CENTRED], "application": [{"scale": "0..255", "mean": [128], "std": [128]}]},
            {},
            CENTRED,
        ),
        ({"training": [LARGE], "other": [SMALL]}, {}, None),
        ({"training": [{}]}, {"known": {"its layer": LARGE}}, LARGE),
        ({"training": [SMALL]}, {"known": {"its layer": LARGE}}, None),
        ({"application": [SMALL]}, {"known": {"its layer": LARGE}}, None),
        ({"training": [LARGE], "application": [SMALL]}, {"known": {"its layer": LARGE}}, LARGE),
    ],
)
def test_a_scale_is_known_only_if_something_gives_it_and_nothing_is_against_it(code, model, known):
    decision = decide_scale(USUAL, findings("scale", **code), Behaviour(**model))
    assert (decision.candidates[0] if decision.origin else None) == known
    assert known or (decision.why_unknown and decision.candidates[0] not in model.get("ruled_out", ()))


def test_a_step_that_no_setting_stands_for_leaves_it_unknown():
    code = findings("scale", training=[SMALL]) + findings("step", training=[{}])
    assert not decide_scale(USUAL, code, Behaviour(), "0..1").origin


@pytest.mark.parametrize(
    ("code", "origin"),
    [
        ({}, "--scale"),
        ({"training": [CENTRED]}, "the training code"),
        ({"training": [SMALL], "application": [CENTRED]}, "--scale"),
        ({"training": [CENTRED], "application": [SMALL]}, None),
    ],
)
def test_the_flag_fills_a_gap_but_does_not_overrule_training(code, origin):
    assert decide_scale(USUAL, findings("scale", **code), Behaviour(), "0..1").origin == origin


@pytest.mark.parametrize(
    ("code", "candidates"),
    [
        ({}, [{}]),
        ({"training": [{}], "application": [RGB]}, [{}]),
        ({"training": [BGR]}, [BGR]),
        ({"training": [RGB], "other": [BGR]}, [RGB]),
        ({"other": [BGR]}, [RGB, BGR]),
        ({"training": [{}], "other": [BGR]}, [RGB, BGR]),
        ({"training": [RGB, BGR]}, [RGB, BGR]),
        ({"training": [BGR], "application": [RGB]}, [RGB, BGR]),
    ],
)
def test_a_sign_of_bgr_that_training_does_not_settle_leaves_the_order_unknown(code, candidates):
    decision = decide_color(findings("color", **code))
    assert (decision.candidates, bool(decision.origin)) == (candidates, len(candidates) == 1)
