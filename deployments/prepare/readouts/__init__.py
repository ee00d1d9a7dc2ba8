"""Works out how a signature's outputs are read, and checks the settings against them."""

from pathlib import Path

from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Readout
from deployments.contract.settings import Kind, OutputSettings
from deployments.prepare.companions import LABEL_FILES
from deployments.prepare.labels.source import LabelSource
from deployments.prepare.readouts.choice import checked_readout
from deployments.prepare.readouts.evidence import OutputSample, is_vector
from deployments.prepare.readouts.kinds import likely_kind, looks_like_text, shown_kind


def plan_readout(
    evidence: OutputSample, settings: OutputSettings, folder: Path, found_labels: list[Path]
) -> tuple[Readout, list[str]]:
    """Returns the readout, and warnings about it. `folder` holds the files that the settings name.

    Labels that were only found, and a kind that is only likely, never stop a model from serving.
    """
    for key in ("tensor", "scores", "classes", "landmarks"):
        if (name := getattr(settings, key)) and name not in evidence.row:
            names = listing(evidence.row)
            raise LoadError(f"output.{key}: the model has no output {name!r}. It has: {names}.")
    if settings.kind == "raw":
        return Readout(), []
    shown = settings.kind or shown_kind(evidence, settings)
    files, warnings = [] if settings.labels or settings.alphabet else found_labels, []
    for file in files:
        try:
            readout, said = _try(shown, evidence, settings.model_copy(update={"labels": str(file)}), folder)
        except LoadError as error:
            warnings.append(f"{file.name} is not used. {error}")
            continue
        if others := [each.name for each in files if each != file]:
            said.append(
                f"The labels are from {file.name}, and not {listing(others)}. Set `output.labels` to choose."
            )
        return readout, said
    try:
        readout, said = _try(shown, evidence, settings, folder)
    except LoadError as error:
        if shown != "raw" or _names_labels(settings):
            raise
        readout, said = Readout(), [f"The labels are not used. {error}" if settings.labels else error.message]
    return readout, said + warnings


def _names_labels(settings: OutputSettings) -> bool:
    """Whether the user asked for labels, and did not just leave a file of them in the folder."""
    labels = settings.labels
    return Path(labels).name not in LABEL_FILES if isinstance(labels, str) else bool(labels)


def _try(
    shown: Kind, evidence: OutputSample, settings: OutputSettings, folder: Path
) -> tuple[Readout, list[str]]:
    kind = shown if shown != "raw" else shown_kind(evidence, settings)
    kind = kind if kind != "raw" else likely_kind(evidence, settings)
    row = evidence.row
    is_demoted = len(row) == 1 and any(
        is_vector(row[name]) and evidence.activation(name) != "none" for name in row
    )
    if kind == "raw" and (settings.labels or is_demoted):
        raise LoadError(_why_no_classes(evidence))
    if kind == "raw":
        return Readout(), []
    labels = folder / settings.labels if isinstance(settings.labels, str) else settings.labels
    readout = checked_readout(kind, evidence, settings, LabelSource(labels, evidence.stated.names))
    readout = readout.model_copy(update={"inferred": kind != shown})
    return readout, _assumptions(readout, evidence, settings)


def advice_for_raw(evidence: OutputSample) -> list[str]:
    if looks_like_text(evidence) or evidence.ctc_classes:
        return ["If it reads text, set `output.alphabet` to its characters, in training order."]
    if any(
        is_vector(each) and each.size > 1 and not evidence.why_no_scores(name)
        for name, each in evidence.row.items()
    ):
        return [
            "If its outputs are the logits of classes, set `output.labels`, or `output: {kind: classes}`."
        ]
    return []


def _why_no_classes(evidence: OutputSample) -> str:
    reasons = (evidence.why_no_scores(name) for name, values in evidence.row.items() if is_vector(values))
    why = next(filter(None, reasons), "none has their shape")
    return f"No output is read as classes: {why}. Set `output.kind` to `classes` if one is, or else to `raw`."


def _assumptions(readout: Readout, evidence: OutputSample, settings: OutputSettings) -> list[str]:
    said = []
    if readout.inferred:
        boxes = f", box_format: {readout.box_format}, nms: {readout.nms}" if readout.nms else ""
        lines = f"layout: {readout.layout}" if readout.layout else f"kind: {readout.kind}{boxes}"
        said.append(
            f"Its output is assumed to be of the kind `{readout.kind}`. If that is right, set "
            f"`output: {{{lines}}}`. If not, set another kind, or `raw`."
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
