"""Decides from the evidence whether a scale and a colour order are known. No model, no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from deployments.contract.findings import Finding, agreed, said
from deployments.contract.question import in_words
from deployments.prepare.scaling.evidence import Behaviour
from deployments.prepare.scaling.options import RecipeCandidate, are_alike, distinct

TRAINING_CODE = "the training code"


@dataclass(frozen=True)
class Decision:
    candidates: list[RecipeCandidate]
    """What may be right, likeliest first."""
    origin: str | None
    """What makes the first candidate known, or None if nothing does."""
    why_unknown: str = ""


def scales_in(findings: Sequence[Finding]) -> list[RecipeCandidate]:
    """Returns the scales that the code shows, with training's first."""
    return [
        each
        for role in ("training", "application", "other")
        for each in said(findings, "scale", role)
        if each
    ]


def decide_scale(
    usual: list[RecipeCandidate], findings: Sequence[Finding], model: Behaviour, flag: str | None = None
) -> Decision:
    """`flag` is `--scale`. It speaks for many models, so evidence about this one can overrule it."""

    def stands(candidate: RecipeCandidate) -> bool:
        return bool(candidate) and not any(are_alike(candidate, each) for each in model.ruled_out)

    trained = said(findings, "scale", "training")
    claims = [*model.known.items(), *((TRAINING_CODE, each) for each in trained if each)]
    # An application often forgets to scale, which the model's behaviour then shows.
    doubts = [
        ("other code", each) for each in said(findings, "scale", "application", "other") if stands(each)
    ]
    doubts = [] if len({origin for origin, _ in claims}) > 1 else doubts
    heard = [candidate for _, candidate in claims + doubts]
    left = distinct([*heard, *filter(stands, [*scales_in(findings), *usual])])
    left = sorted(left, key=lambda each: not stands(each))
    against = [(origin, each) for origin, each in claims + doubts if not are_alike(heard[0], each)]
    if has_step := said(findings, "step", "training"):
        why = "The training code also changes pixels in a way that tagserve can't follow or repeat."
    elif claims and against:
        (first, ours), (second, theirs) = claims[0], against[0]
        second = "it also" if second == first else second
        why = f"The evidence conflicts: {first} gives `{in_words(ours)}`, "
        why += f"but {second} gives `{in_words(theirs)}`."
    elif {} in trained and not model.known:
        why = "The training code could not be followed far enough to tell how pixels were scaled."
    elif not claims:
        why = "Nothing in its files or its training code says how pixels were scaled."
    elif not stands(claims[0][1]):
        why = f"Its behaviour rules out `{in_words(claims[0][1])}`, which {claims[0][0]} gives."
    else:
        return Decision([claims[-1][1]], claims[-1][0])
    if not flag:
        return Decision(left, None, why)
    stated = {"scale": flag}
    if stands(stated) and not has_step and (not claims or any(are_alike(stated, each) for _, each in claims)):
        return Decision([stated], "--scale")
    return Decision(left, None, f"`--scale {flag}` is not used, since the evidence is against it. {why}")


def decide_color(findings: Sequence[Finding]) -> Decision:
    """With no sign of BGR, the candidate is empty, and the convention holds."""
    trained = agreed(findings, "color")
    if trained and all(each == trained for each in said(findings, "color", "application")):
        return Decision([trained], TRAINING_CODE)
    if {"color": "bgr"} not in said(findings, "color", "training", "application", "other"):
        return Decision([{}], "the convention")
    why = (
        "Its code has images in BGR order, as OpenCV reads them, and does not settle which order it learned."
    )
    return Decision([{"color": "rgb"}, {"color": "bgr"}], None, why)
