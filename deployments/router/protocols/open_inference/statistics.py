"""Triton's statistics extension. A field that the routers keep no figure for is left out."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from deployments.contract.request import Request
from deployments.contract.table import Metrics
from deployments.monitoring.metrics import MetricLabels, labels_of
from deployments.router.core import Core

_STAGES = {"queue": "queue_seconds", "compute_input": "decode_seconds", "compute_infer": "engine_seconds"}


async def statistics(core: Core, about: Request) -> dict[str, Any]:
    """Returns the statistics of every served version, unless `about` names a model or a version."""
    if about.tag:  # for its errors
        core.dispatcher.resolver.resolve(about.tag, about.version, count=False)
    versions = [
        (tag, version)
        for tag, entry in core.dispatcher.table.models.items()
        for version in sorted(entry.routes)
        if not about.tag or (about.tag == tag and about.version in (None, version))
    ]
    routers = await core.supervisor.metrics()
    return {"model_stats": await asyncio.to_thread(_summed, routers.values(), versions)}


def _summed(routers: Iterable[Metrics], versions: list[tuple[str, int]]) -> list[dict[str, Any]]:
    totals: dict[MetricLabels, Counter[str]] = defaultdict(Counter)
    for metrics in routers:
        for (name, labels), values in metrics.items():
            total = totals[labels[:2]]
            if name.endswith("_seconds"):  # the counts in its buckets, and then the sum
                total[name] += int(sum(values[:-1]))
                total[f"{name} ns"] += round(values[-1] * 1e9)
            elif name == "requests":
                total["success" if ("outcome", "ok") in labels else "fail"] += int(values[0])
            elif name == "images":
                total[name] += int(values[0])
    return [_model(tag, version, totals[labels_of(tag, version)]) for tag, version in versions]


def _model(tag: str, version: int, total: Counter[str]) -> dict[str, Any]:
    stages = {
        "success": {"count": total["success"], "ns": total["request_seconds ns"]},
        "fail": {"count": total["fail"]},
        **{theirs: {"count": total[ours], "ns": total[f"{ours} ns"]} for theirs, ours in _STAGES.items()},
    }
    return {
        "name": tag,
        "version": str(version),
        "inference_count": total["images"],
        "inference_stats": stages,
    }
