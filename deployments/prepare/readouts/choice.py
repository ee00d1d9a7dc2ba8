"""Makes the readout that some settings ask for, and finds other settings where that does not fit."""

from contextlib import suppress
from typing import Any, get_args

from deployments.contract.errors import LoadError
from deployments.contract.manifest import Readout
from deployments.contract.settings import BoxFormat, Kind, OutputSettings, Task
from deployments.prepare.labels.source import LabelSource
from deployments.prepare.readouts.boxes import plan_boxes
from deployments.prepare.readouts.check import check_readout
from deployments.prepare.readouts.evidence import Misreading, OutputSample
from deployments.prepare.readouts.kinds import likely_kind, shown_kind
from deployments.prepare.readouts.plans import plan_classes, plan_image, plan_mask, plan_text
from deployments.prepare.readouts.yolo import LAYOUTS, yolo_layout

_PLANS = {
    "classes": plan_classes,
    "text": plan_text,
    "boxes": plan_boxes,
    "mask": plan_mask,
    "image": plan_image,
}


def checked_readout(
    kind: Kind, evidence: OutputSample, settings: OutputSettings, source: LabelSource
) -> Readout:
    """Returns a readout that has passed the check. If it fails, the error names the settings that pass."""
    try:
        return _checked(kind, evidence, settings, source)
    except Misreading as error:
        if fitting := _fitting(kind, evidence, settings, source):
            advice = "Set the one that is right." if fitting[1:] else "Set that instead."
            raise LoadError(f"{error} They fit {' or '.join(fitting)}. {advice}") from None
        is_yolo = settings.layout in LAYOUTS or yolo_layout(evidence)
        pose = " For a pose model, set `output: {task: pose}` and give it labels." if is_yolo else ""
        raise LoadError(f"{error} Set `output: {{kind: raw}}` to get them as they are.{pose}") from None


def _checked(kind: Kind, evidence: OutputSample, settings: OutputSettings, source: LabelSource) -> Readout:
    readout = _PLANS[kind](evidence, settings, source)
    any_scores = settings.activation == "none" and readout.layout not in LAYOUTS
    readout = readout.model_copy(update={"threshold": settings.threshold, "any_scores": any_scores})
    check_readout(readout, evidence)
    return readout


def _fitting(kind: Kind, evidence: OutputSample, settings: OutputSettings, source: LabelSource) -> list[str]:
    """Returns the settings that pass, from the first group of changes that has any."""
    given = settings.model_dump(exclude_none=True)
    kinds = (find(evidence, OutputSettings()) for find in (shown_kind, likely_kind))
    own_kind = next(
        (each for each in kinds if each != "raw"), "classes" if len(evidence.row) == 1 else "boxes"
    )
    groups: list[tuple[dict[str, Any], list[dict[str, Any]]]] = [
        *(
            ({}, [{"layout": each} | task for each in LAYOUTS])
            for task in ({}, *({"task": each} for each in get_args(Task)))
        ),
        (given, [{"box_format": each} for each in get_args(BoxFormat) if kind == "boxes"]),
        (given, [{"activation": each} for each in ("sigmoid", "softmax", "none")]),
        ({}, [{"kind": own_kind}]),
    ]
    for kept, changes in groups:
        fitting = []
        for change in changes:
            with suppress(LoadError):
                other = change.get("kind") or ("boxes" if "layout" in change else kind)
                _checked(other, evidence, OutputSettings(**kept | change), source)
                fitting.append("`output: {" + ", ".join(map(": ".join, change.items())) + "}`")
        if fitting:
            return fitting
    return []
