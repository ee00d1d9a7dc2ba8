"""Models as `/models` and `tagserve inspect` show them: plain JSON values."""

from collections.abc import Iterable
from typing import Any

from deployments.contract.findings import Finding, Hints
from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.question import line_for
from deployments.contract.signature import TensorSpec
from deployments.contract.table import Metrics, ModelEntry, VersionStatus

_REPLICA_FACTS = (
    "node",
    "address",
    "pid",
    "gpu",
    "gpu_share",
    "gpu_memory_limit_mb",
    "max_batch",
    "device",
    "engine",
    "precision",
)


def describe_model(
    tag: str, entry: ModelEntry, routers: Iterable[Metrics] = (), kept: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Describes a model: the version with most traffic at the top level, and all under `versions`.

    `kept` holds the figures of its captures.
    """
    leading = max(entry.traffic, key=lambda number: (entry.traffic[number], number), default=None)
    versions = [_version(status, _role(status, entry, leading), kept) for status in entry.versions]
    answering = (each for each in versions if each["version"] == leading and each["role"])
    total = sum(entry.split.values())
    return {
        "tag": tag,
        **next(answering, _version(VersionStatus(0, entry.state), None)),
        "version": leading,
        "state": entry.state,
        "reason": entry.reason,
        "replicas": [replica for described in versions for replica in described["replicas"]],
        "labels": entry.version_labels,
        "traffic": {str(number): round(100 * weight / total, 4) for number, weight in entry.traffic.items()},
        "shadow": None if entry.shadow is None else _shadow(tag, entry.shadow, list(routers)),
        "capture": entry.capture
        and entry.capture.model_dump(exclude={"to"}) | {"problem": kept and kept["problem"]},
        "versions": versions,
        "unstored_verdicts": [each.model_dump() for each in entry.unstored],
    }


def _role(status: VersionStatus, entry: ModelEntry, leading: int | None) -> str | None:
    """Returns what a revision is used for, or None if another revision or none has its version's route."""
    if not (route := entry.routes.get(status.version)) or route.revision != status.revision:
        return None
    if status.version in entry.traffic:
        is_outweighed = any(each > entry.traffic[status.version] for each in entry.unserved.values())
        return "main" if status.version == leading and not is_outweighed else "canary"
    return "shadow" if status.version == entry.shadow else "standby"


def _shadow(tag: str, version: int, routers: list[Metrics]) -> dict[str, Any]:
    labels = ("model", tag), ("version", str(version))
    counts = {
        outcome: sum(
            int(each.get(("shadow_images", (*labels, ("outcome", outcome))), [0])[0]) for each in routers
        )
        for outcome in ("agreed", "differed", "failed", "dropped")
    }
    compared = sum(counts.values()) - counts["dropped"]
    return {"version": version, "agreement": counts["agreed"] / compared if compared else None, **counts}


def describe_manifest(manifest: Manifest | None, findings: Iterable[Finding] = ()) -> dict[str, Any]:
    if manifest is None:
        blank = dict.fromkeys(("format", "saved_by", "signature", "preprocessing", "question", "output"))
        return blank | {"stateful": False, "signatures": {}, "notes": [], "warnings": []}
    readout, question = manifest.default.readout, manifest.default.question
    return {
        "format": manifest.format,
        "saved_by": manifest.saved_by,
        "signature": manifest.default_signature,
        "preprocessing": _preprocessing(manifest.default, findings),
        "question": question,
        "output": {
            "kind": readout.kind,
            "tensor": readout.tensor or None,
            "labels": len(readout.labels),
            "inferred": readout.inferred,
        },
        "stateful": manifest.stateful,
        "signatures": {name: _endpoint(endpoint) for name, endpoint in manifest.endpoints.items()},
        "notes": list(manifest.notes),
        "warnings": [*filter(None, [question]), *manifest.default.warnings, *manifest.warnings],
    } | ({"steps": list(map(str, manifest.steps))} if manifest.steps else {})


def _version(status: VersionStatus, role: str | None, kept: dict[str, Any] | None = None) -> dict[str, Any]:
    described = describe_manifest(status.manifest, status.findings)
    described["warnings"] += status.warnings
    described["warnings"] += sorted({each["warning"] for each in status.replicas if each["warning"]})
    described["warnings"] += filter(None, [status.fallback])
    replicas = [{key: each[key] for key in _REPLICA_FACTS} for each in status.replicas]
    return {
        "version": status.version,
        "state": status.state,
        "reason": status.reason,
        "role": role,
        "outdated": status.outdated,
        "objection": status.objection,
        "app": status.app,
        "revision": status.revision,
        "settings_file": status.settings_file,
        "engine": status.engine,
        "engine_reason": status.engine_reason,
        "fallback": status.fallback,
        **status.quick_forms,
        "evaluation": status.verdict and status.verdict.model_dump() | {"summary": status.verdict.summary},
        "live_accuracy": kept and _live_accuracy(status, kept["accuracy"]),
        **described,
        "replicas": [{"version": status.version, **each} for each in replicas],
    }


def _live_accuracy(status: VersionStatus, by_digest: dict[tuple[int, str], Any]) -> dict[str, Any] | None:
    if not (figures := status.manifest and by_digest.get((status.version, status.manifest.digest))):
        return None
    summary = f"For its accuracy in use, review its random sample, which has {figures['sampled']:,} so far."
    if figures["interval"]:
        low, high = figures["interval"]
        summary = (
            f"It is right on {figures['accuracy']:.1%} of images in use (95% interval {low:.1%} to "
            f"{high:.1%}, from {figures['photos']:,} labelled of {figures['sampled']:,} sampled)."
        )
    return {**figures, "summary": summary}


def _endpoint(endpoint: Endpoint) -> dict[str, Any]:
    signature = endpoint.signature

    def tensors(specs: dict[str, TensorSpec]) -> dict[str, Any]:
        return {
            name: spec.model_dump(mode="json", include={"dtype", "shape"}) for name, spec in specs.items()
        }

    return {
        "inputs": tensors(signature.required),
        "optional_inputs": tensors({name: signature.inputs[name] for name in signature.constants}),
        "outputs": tensors(signature.outputs),
        "takes_images": endpoint.recipe is not None,
        "batched": signature.batchable,
        "why_unbatched": signature.why_unbatched,
    }


def describe_finding(finding: Finding) -> dict[str, Any]:
    return finding.model_dump(mode="json", exclude={"size", "channels"})


def _preprocessing(endpoint: Endpoint, findings: Iterable[Finding]) -> dict[str, Any] | None:
    if (recipe := endpoint.recipe) is None:
        return None
    if recipe.feed != "pixels":
        return recipe.model_dump(mode="json", include={"input", "origin", "confidence", "others"})
    inner = {"dtype", "feed", "batch_axis", "channel_axis", "quantization", "fillers", "crop_rounding"}
    described = recipe.model_dump(mode="json", exclude=inner)
    if endpoint.candidates:  # what it was probed with is nothing to rely on
        described |= dict.fromkeys(key for each in endpoint.candidates for key in ("mean", "std", *each))
    about = list(map(describe_finding, Hints(findings=tuple(findings)).about(recipe)))
    return described | {"candidates": list(map(line_for, endpoint.candidates)), "findings": about}
