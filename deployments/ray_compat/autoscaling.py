"""Autoscaling policies. Serve's controller runs them by value, so they import nothing of ours."""

import math
import time
from typing import Any

import ray

BACKLOG = "tagserve_backlog_rows"

_COUNT_NODES_EVERY_SECONDS = 2


def replicas_for_backlog(context: Any) -> tuple[int, dict[str, Any]]:
    """Scales on the routers' backlog of rows. Serve counts calls, but one call carries many rows.

    Every call tells its replica the router's whole backlog, so each replica reports the total.
    """
    reports = (context.aggregated_metrics or {}).get(BACKLOG, {})
    if not reports:
        return context.target_num_replicas, {}
    return max(1, math.ceil(max(reports.values()) / context.config.target_ongoing_requests)), {}


def on_every_node(context: Any) -> tuple[int, dict[str, Any]]:
    """Scales to `min_replicas` replicas for each live node."""
    state = context.policy_state
    if time.time() - state.get("counted_at", 0) > _COUNT_NODES_EVERY_SECONDS:
        state = {"counted_at": time.time(), "nodes": sum(node["Alive"] for node in ray.nodes())}
    return state["nodes"] * context.config.min_replicas, {
        "counted_at": state["counted_at"],
        "nodes": state["nodes"],
    }
