"""What a model's metadata, its saved loss and its training code say of its output."""

from typing import Any

from deployments.contract.findings import agreed, said
from deployments.contract.settings import OutputSettings, Settings
from deployments.prepare.companions import Companions
from deployments.prepare.readouts.evidence import OutputSample, is_vector

# Features that were cut from a classifier end in one of these.
_POOLING = {
    "mean",
    "reducemean",
    "globalaveragepool",
    "avgpool",
    "averagepool",
    "averagepool2d",
    "max",
    "reducemax",
}


def with_findings(evidence: OutputSample, settings: Settings, companions: Companions) -> OutputSettings:
    """Returns the `output` settings, with what is known without them."""
    output = settings.output
    # What is stated of one kind of answer says nothing of another.
    if output.kind in (None, evidence.stated.output.get("kind")) and not settings.graph.outputs:
        output = OutputSettings(**evidence.stated.output | output.model_dump(exclude_none=True))
    name = output.tensor or ("logits" if "logits" in evidence.row else next(iter(evidence.row)))
    values, others = evidence.row.get(name), len(evidence.row) > 1 and name != "logits"
    if (
        others
        or values is None
        or not is_vector(values)
        or settings.graph.outputs
        or evidence.why_no_scores(name)
        or output.kind not in (None, "classes")
    ):
        return output
    findings = companions.hints.about(evidence.recipe) if evidence.recipe else []
    found: dict[str, Any] = {}
    is_activated = evidence.activation(name) != "none"
    if not (is_activated or output.activation):
        of_code = {} if evidence.head_ops[name] & _POOLING else agreed(findings, "activation")
        activation = evidence.stated.activation or of_code.get("activation")
        found |= {"activation": activation} if values.size > 1 or activation == "sigmoid" else {}
    names = [
        each for each in said(findings, "labels", "training") if len(each["labels"]) == max(values.size, 2)
    ]
    if (
        len(names) == 1
        and not (output.labels or companions.labels)
        and (is_activated or output.kind or found.get("activation"))
    ):
        found |= names[0]
    return output.model_copy(update=found)
