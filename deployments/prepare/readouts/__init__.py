"""Works out how a signature's outputs are read, and checks the settings against them."""

from pathlib import Path
from typing import Any

from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Readout
from deployments.contract.settings import Kind, OutputSettings
from deployments.prepare.labels import Labels, read_alphabet, read_labels
from deployments.prepare.readouts.boxes import plan_boxes
from deployments.prepare.readouts.evidence import Evidence, is_vector
from deployments.prepare.readouts.kinds import likely_kind, looks_like_text, shown_kind
from deployments.prepare.readouts.plans import plan_classes, plan_planes, plan_text

_PLANS = {
    "classes": plan_classes,
    "text": plan_text,
    "boxes": plan_boxes,
    "mask": plan_planes,
    "image": plan_planes,
}


def plan_readout(
    evidence: Evidence, settings: OutputSettings, folder: Path, found_labels: list[Path]
) -> tuple[Readout, list[str]]:
    """Also gives warnings. `folder` holds the files that the settings name.

    Labels that were only found, and a kind that is only likely, never stop a model from serving.
    """
    for key in ("tensor", "scores", "classes", "landmarks"):
        if (name := getattr(settings, key)) and name not in evidence.row:
            names = listing(evidence.row)
            raise LoadError(f"output.{key}: the model has no output {name!r}. It has: {names}.")
    if settings.kind == "raw":
        return Readout(), []
    shown = settings.kind or shown_kind(evidence, settings)
    warnings = []
    for file in [*([] if settings.labels or settings.alphabet else found_labels), None]:
        trying = settings.model_copy(update={"labels": str(file)}) if file else settings
        kind = shown if shown != "raw" else shown_kind(evidence, trying)
        kind = kind if kind != "raw" else likely_kind(evidence, trying)
        try:
            if kind == "raw" and trying.labels:
                raise LoadError(_why_no_classes(evidence))
            readout = _plan(kind, evidence, trying, folder)
        except LoadError as error:
            if shown != "raw" and not file:
                raise
            about = Path(trying.labels).name if isinstance(trying.labels, str) else "output.labels"
            warnings.append(f"{about} is not used. {error}" if trying.labels else error.message)
            continue
        readout = readout.model_copy(update={"inferred": shown == "raw" and kind != "raw"})
        return readout, _assumptions(readout, evidence, settings) + ([] if file else warnings)
    return Readout(), warnings


def advice_for_raw(evidence: Evidence) -> list[str]:
    if looks_like_text(evidence) or evidence.ctc_classes:
        return ["If it reads text, set `output.alphabet` to its characters, in training order."]
    if any(
        is_vector(each) and each.size > 1 and not evidence.why_no_scores(name)
        for name, each in evidence.row.items()
    ):
        return ["If its outputs are the logits of classes, set `output.labels`, or `output.kind: classes`."]
    return []


def _plan(kind: Kind, evidence: Evidence, settings: OutputSettings, folder: Path) -> Readout:
    if kind == "raw":
        return Readout()
    labels = _labels(settings, folder, kind, evidence)
    common: dict[str, Any] = {"kind": kind, "labels": labels, "threshold": settings.threshold}
    return Readout(**common | _PLANS[kind](evidence, settings, labels, kind))


def _labels(settings: OutputSettings, folder: Path, kind: Kind, evidence: Evidence) -> Labels:
    labels = settings.labels
    if not isinstance(labels, str):
        return dict(enumerate(labels)) if isinstance(labels, list) else labels or {}
    data, name = (folder / labels).read_bytes(), Path(labels).name
    if kind == "text":
        classes = evidence.ctc_classes or max(
            each.shape[-1] if each.ndim else 0 for each in evidence.row.values()
        )
        if len(alphabet := read_alphabet(data, name)) == classes - 1:
            return alphabet
    return read_labels(data, name, sparse=kind == "boxes")


def _why_no_classes(evidence: Evidence) -> str:
    reasons = (evidence.why_no_scores(name) for name, values in evidence.row.items() if is_vector(values))
    why = next(filter(None, reasons), "none has their shape")
    return f"No output is taken for the scores of classes: {why}. If one is, set `output.kind`."


def _assumptions(readout: Readout, evidence: Evidence, settings: OutputSettings) -> list[str]:
    said = []
    if readout.inferred:
        lines = f"kind: {readout.kind}" + (
            f", box_format: {readout.box_format}, nms: {readout.nms}" if readout.nms else ""
        )
        said.append(
            f"Its output is assumed to be of the kind `{readout.kind}`, so each prediction holds "
            f"`outputs` too. If that is right, set `output: {{{lines}}}`. If not, set another kind, or `raw`."
        )
    others = [
        name
        for name in evidence.row
        if evidence.activation(name) == "softmax" and is_vector(evidence.row[name])
    ]
    if readout.kind == "classes" and not settings.tensor and others and readout.tensor not in others:
        said.append(
            f"The labels fit {readout.tensor!r}, so that is read as classes, although {others[0]!r} is the "
            "one that ends in a softmax. Set `output.tensor` to the one that you mean."
        )
    return said
