"""Finds out what the cluster has to offer."""

import math
from functools import cache
from typing import Any

import ray

from deployments.contract.options import ServerOptions, Site
from deployments.machine.cards import card_memory
from deployments.placement.hardware import MB, Hardware, this_machine


def survey(options: ServerOptions, site: Site) -> Hardware:
    if site.embedded:
        return this_machine(options, site.cards)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    # A node that offers no CPU, such as a cluster's head, runs no model.
    workers = [node for node in nodes if node["Resources"].get("CPU")]
    cards = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in workers}
    sizes = [_card_bytes_on(node) for node, count in cards.items() if count and not options.gpu_memory]
    return Hardware(
        cores=int(sum(node["Resources"]["CPU"] for node in workers)),
        cards=tuple(map(str, range(sum(cards.values()) if options.gpus is None else options.gpus))),
        card_bytes=options.gpu_memory or min(filter(None, sizes), default=Hardware.card_bytes),
        cards_per_node=max([1, *cards.values()]),
        nodes=max(1, len(workers)),
        memory_bytes=options.memory_mb * MB if options.memory_mb else math.inf,
        embedded=False,
    )


@cache
def _card_bytes_on(node: str) -> int | None:
    task: Any = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node})(card_memory)
    try:
        size: int | None = ray.get(task.remote(), timeout=60)
    except ray.exceptions.RayError:
        return None
    return size
