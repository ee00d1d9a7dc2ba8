"""Builds a snapshot from a private copy of a model's files."""

import json
import shutil
from pathlib import Path
from typing import Any

from deployments.contract.errors import LoadError, listing, suggestion
from deployments.contract.findings import Hints, agreed
from deployments.contract.manifest import Endpoint, Manifest, Recipe
from deployments.contract.settings import ImageSettings, OutputSettings, Settings
from deployments.contract.signature import Signature
from deployments.contract.source import HINTS
from deployments.contract.tensors import count_bytes
from deployments.engines import find_engine
from deployments.outputs import has_no_numbers
from deployments.prepare import formats
from deployments.prepare.companions import FOLDER, OWN_METADATA, Companions
from deployments.prepare.digest import digest_as_served, digest_of_files
from deployments.prepare.formats.base import Converted, ModelFacts
from deployments.prepare.metadata.stated import Stated
from deployments.prepare.probing import probe_signature
from deployments.prepare.probing.behaviour import ProbeResult
from deployments.prepare.unused import check_unused
from deployments.snapshots.hooks import Hooks, import_module
from deployments.snapshots.snapshot import Probe, Snapshot, files

_USUAL_SIGNATURES = ("serving_default", "serve", "predict_images", "predict")
# A convolutional network's live activations, as a multiple of its input. A GPU that still runs
# out halves its batches.
_ACTIVATIONS_PER_INPUT_BYTE = 48


def build_snapshot(staged: Path, settings: Settings, folder: Path) -> Snapshot:
    """Builds a snapshot in `folder`, and uses up `staged`, which holds model/ and extra/."""
    hints = Hints.model_validate_json((staged / HINTS).read_bytes()) if (staged / HINTS).exists() else Hints()
    snapshot, digest = Snapshot(folder), digest_of_files(staged, settings)
    folder.mkdir()
    if (staged / "extra").exists():
        shutil.move(staged / "extra", folder / "extra")
    module = import_module(folder / settings.module) if settings.module else None
    user = Hooks.of(module)
    model_format, converted = formats.convert(staged / "model", settings, module, snapshot.model_folder)
    model = model_format.open(snapshot.model_folder)
    signatures = {name: each for name, each in model.signatures.items() if name not in converted.left_out}
    left_out = {
        name: f"The signature {name!r} can't be served. {why}" for name, why in converted.left_out.items()
    }
    _check_constants(settings, signatures, converted)
    facts = {name: model.facts(each) for name, each in signatures.items()}
    default = _default_signature(settings, signatures, facts, left_out)
    companions = _companions(folder, converted, hints, signatures[default])

    def probe(name: str, settings: Settings, user: Hooks) -> ProbeResult:
        return probe_signature(model, facts[name], signatures[name], settings, user, folder, companions)

    found = {default: probe(default, settings, user)}
    _check_numbers(found[default])
    # The settings are written for the default signature; the others use as much of them as fits.
    bare = settings.model_copy(update={"output": OutputSettings()})
    attempts = (settings, bare, bare.model_copy(update={"image": ImageSettings()}))
    for name in (name for name in signatures if name != default):
        found[name] = ProbeResult(Endpoint(signature=signatures[name]))
        for attempt in attempts:
            try:
                found[name] = probe(
                    name, attempt, Hooks(user.preprocess if attempt is not attempts[-1] else None)
                )
                break
            except LoadError:
                continue

    # Updates behind a training switch that is off never run.
    stateful = any(
        facts[name].has_state and (each.random or not _has_switch(converted, each))
        for name, each in found.items()
    )
    first = found[default].pairs[0][0] if found[default].pairs else {}
    manifest = Manifest(
        format=converted.format,
        saved_by=converted.saved_by,
        endpoints={name: _as_served(each.endpoint, stateful) for name, each in sorted(found.items())},
        default_signature=default,
        digest=digest_as_served(digest, found[default].endpoint),
        opened_by=model_format.name,
        reference_engine=model_format.reference_engine,
        stateful=stateful,
        quantized=any(each.is_quantized for each in facts.values()),
        why_unverifiable=_why_unverifiable(found, facts, stateful),
        weight_bytes=sum((snapshot.model_folder / n).stat().st_size for n in files(snapshot.model_folder)),
        activation_bytes=_ACTIVATIONS_PER_INPUT_BYTE * _row_bytes(first),
        module=settings.module if user != Hooks() else None,
        notes=(
            *(f"{name} is fed {value}." for name, value in converted.fixed.items()),
            *_assumed_resizing(found[default].endpoint.recipe, settings, companions),
            *converted.notes,
            *found[default].notes,
        ),
    )
    warnings = (
        *converted.warnings,
        *left_out.values(),
        *found[default].warnings,
        *check_unused(settings, manifest, converted),
    )
    off_card = filter(None, [find_engine(manifest.reference_engine).why_no_card(manifest)])
    manifest = manifest.model_copy(update={"warnings": warnings, "notes": (*manifest.notes, *off_card)})
    probes = [Probe(name, *pair) for name, each in found.items() for pair in each.pairs]
    model.optimize(manifest, probes)
    snapshot.write(manifest, settings, probes, model.warmup_requests(manifest))
    return snapshot


def _companions(folder: Path, converted: Converted, hints: Hints, signature: Signature) -> Companions:
    """Puts what was inside the model's files with what lay beside them, and reads it all."""
    inside = (
        {OWN_METADATA: json.dumps(converted.metadata, default=str, skipkeys=True).encode()}
        if converted.metadata
        else {}
    )
    (folder / FOLDER).mkdir(parents=True, exist_ok=True)
    for name, data in (converted.companions | inside).items():
        if not (folder / FOLDER / name).exists():
            (folder / FOLDER / name).write_bytes(data)
    companions = Companions.read(folder, signature)
    companions.stated |= Stated(converted.recipe, activation=converted.activation)
    companions.hints = hints
    return companions


def _assumed_resizing(recipe: Recipe | None, settings: Settings, companions: Companions) -> tuple[str, ...]:
    if not recipe or recipe.feed != "pixels" or recipe.resize == "none" or settings.image.filter:
        return ()
    if (
        recipe.filter != "bilinear"
        or "filter" in companions.stated.image
        or agreed(companions.hints.about(recipe), "resize")
    ):
        return ()
    return (
        f"The resize filter is assumed to be `{recipe.filter}`, which can move scores by 0.1 or more. Set "
        "`image.filter` to the one that training used: for `image_dataset_from_directory`, `tf-bilinear`.",
    )


def _check_constants(settings: Settings, signatures: dict[str, Signature], converted: Converted) -> None:
    inputs = {name for signature in signatures.values() for name in signature.inputs}
    for name in (name.removesuffix(":0") for name in settings.graph.constants):
        if name not in inputs and name not in converted.fixed:
            advice = suggestion(name, inputs) or f" Its inputs: {listing(sorted(inputs))}."
            raise LoadError(f"graph.constants: the model needs no value for {name!r}.{advice}")


def _check_numbers(probed: ProbeResult) -> None:
    """Refuses an image model that gives only NaN. Others pass, as made-up tensors may be out of range."""
    if probed.endpoint.recipe is None:
        return
    if has_no_numbers(array for _, outputs in probed.pairs for array in outputs.values()):
        raise LoadError(
            "The model answers only NaN or infinity. Check `image.scale`. If that is right, its weights "
            "are broken, as after a training run that diverged: use an earlier checkpoint."
        )


def _default_signature(
    settings: Settings,
    signatures: dict[str, Signature],
    facts: dict[str, ModelFacts],
    left_out: dict[str, str],
) -> str:
    if why := left_out.get(settings.signature or _USUAL_SIGNATURES[0]):
        raise LoadError(
            why + (f" Or set `signature` to one of: {listing(signatures)}." if signatures else "")
        )
    if not signatures:
        raise LoadError(" ".join(left_out.values()) or "The model has no signature. Export it with one.")
    if settings.signature and settings.signature not in signatures:
        names = listing(signatures)
        raise LoadError(f"signature: the model has no {settings.signature!r}. It has: {names}.")

    def rank(name: str) -> tuple[bool, int]:
        # An Estimator's default takes tf.Example records, while its `predict` takes the tensors.
        examples = facts[name].parses_examples
        usual = _USUAL_SIGNATURES.index(name) if name in _USUAL_SIGNATURES else len(_USUAL_SIGNATURES)
        return examples, usual

    return settings.signature or min(signatures, key=rank)


def _has_switch(converted: Converted, probed: ProbeResult) -> bool:
    constants = probed.endpoint.signature.constants.values()
    values = [*converted.fixed.values(), *(constant.value for constant in constants)]
    return any(value is False for value in values)


def _as_served(endpoint: Endpoint, stateful: bool) -> Endpoint:
    if not stateful:
        return endpoint
    changes = {"why_unbatched": "it has state", "rowwise": False}
    warnings = tuple(text for text in endpoint.warnings if "at random" not in text)
    signature = endpoint.signature.model_copy(update=changes)
    return endpoint.model_copy(update={"signature": signature, "warnings": warnings})


def _why_unverifiable(
    found: dict[str, ProbeResult], facts: dict[str, ModelFacts], stateful: bool
) -> str | None:
    if stateful:
        return "the model has state"
    for name, probed in found.items():
        if any(spec.dtype == "string" for spec in probed.endpoint.signature.outputs.values()):
            return "the model returns strings"
        if facts[name].is_quantized:
            return "the model is quantized, and each engine rounds in its own way"
        if probed.random:
            return "the model answers at random"
        if not probed.pairs:
            return f"no input could be made up for the signature {name!r}"
        empty = any(not array.size for _, outputs in probed.pairs for array in outputs.values())
        if empty or facts[name].result_size_varies:
            return "the size of its outputs depends on the image, so probes would prove nothing"
    return None


def _row_bytes(inputs: dict[str, Any]) -> int:
    encoded = any(array.dtype == object for array in inputs.values())
    numbers = sum(4 * array.size for array in inputs.values())
    return 4 * 3 * 299**2 if encoded else max(numbers, count_bytes(inputs))
