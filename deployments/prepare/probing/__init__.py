"""Runs a signature on made-up inputs, to learn what it takes, how it behaves and what it gives."""

from pathlib import Path

from deployments.contract.manifest import Readout, Recipe
from deployments.contract.settings import ImageSettings, Settings
from deployments.contract.signature import Signature
from deployments.outputs import dequantized, row_of
from deployments.prepare.companions import Companions
from deployments.prepare.formats.base import ModelFacts, OpenModel
from deployments.prepare.metadata.stated import Stated
from deployments.prepare.metadata.yolo import FILTER, PAD_COLOR
from deployments.prepare.probing.behaviour import ProbeResult, study
from deployments.prepare.probing.calls import ProbeCalls, changed
from deployments.prepare.probing.inputs import InputSearch
from deployments.prepare.readouts import advice_for_raw, plan_readout
from deployments.prepare.readouts.evidence import OutputSample
from deployments.prepare.readouts.found import with_findings
from deployments.prepare.readouts.yolo import LAYOUTS
from deployments.prepare.scaling import settle_scale
from deployments.snapshots.hooks import Hooks


def probe_signature(
    model: OpenModel,
    facts: ModelFacts,
    signature: Signature,
    settings: Settings,
    user: Hooks,
    folder: Path,
    companions: Companions,
) -> ProbeResult:
    """Finds a signature's recipe, behaviour and readout. `folder` holds the files that the settings name."""
    calls, output = ProbeCalls(model, user), settings.output

    def attempt(reads_text: bool) -> ProbeResult:
        notes: list[str] = []
        search = InputSearch(calls, facts, signature, settings, user)
        endpoint, has_run = search.find(companions.stated.image, reads_text, notes)
        if not has_run:
            warning = "No input could be made up for it, so it has never been run, and is not warmed up."
            return ProbeResult(endpoint, notes=notes, warnings=[warning])
        endpoint = settle_scale(model, facts, endpoint, settings.image, companions)
        probed = study(calls, facts, endpoint)
        probed.notes, readout = notes, Readout(kind="hook")
        if not user.postprocess:
            evidence = _evidence(calls, facts, probed, companions.stated)
            readout, warnings = plan_readout(
                evidence, with_findings(evidence, settings, companions), folder, companions.labels
            )
            probed.warnings += warnings
            if readout.kind == "raw" and endpoint.recipe and not output.kind:
                probed.notes += advice_for_raw(evidence)
        if readout.kind == "text" and not reads_text:  # its image may then lie the other way round
            return attempt(reads_text=True)
        recipe = _letterboxed(probed.endpoint.recipe, readout, settings.image, companions.stated)
        probed.endpoint = changed(probed.endpoint, recipe=recipe, readout=readout)
        return probed

    return attempt(output.kind == "text" or bool(output.alphabet) or facts.decodes_ctc)


def _letterboxed(
    recipe: Recipe | None, readout: Readout, settings: ImageSettings, stated: Stated
) -> Recipe | None:
    """Pads the images of a YOLO model, even one with no metadata, if tagserve maps its boxes back."""
    is_yolo = readout.layout in LAYOUTS or stated.image.get("resize") == "pad"
    if not is_yolo or recipe is None or recipe.feed != "pixels" or recipe.resize == "none":
        return recipe
    # The user's own code can't know where the padding lies.
    usual = "stretch" if readout.kind in ("hook", "raw") else stated.image.get("resize", "pad")
    if (resize := settings.resize or usual) != "pad":
        return changed(recipe, resize=resize)
    color = settings.pad_color or settings.background or PAD_COLOR
    return changed(recipe, resize=resize, filter=settings.filter or FILTER, pad_color=color)


def _evidence(calls: ProbeCalls, facts: ModelFacts, probed: ProbeResult, stated: Stated) -> OutputSample:
    endpoint, (inputs, outputs) = probed.endpoint, probed.pairs[0]
    every = [*(each for _, each in probed.pairs), *calls.on_photos(endpoint)]
    scores = facts.ctc_scores(inputs)
    return OutputSample(
        rows=[dequantized(row_of(each, endpoint.signature, 0), endpoint.signature) for each in every],
        last_ops={name: facts.last_op(name) for name in outputs},
        head_ops={name: facts.head_ops(name) for name in outputs},
        recipe=endpoint.recipe,
        size=endpoint.probe_size,
        stated=stated,
        detected_classes=facts.detected_classes,
        ctc_classes=None if scores is None else scores.shape[-1],
    )
