"""The routers of one node: how many there are, and how they divide its limits."""

import math

from deployments.contract.options import ServerOptions
from deployments.machine import hardware

# A router fills one core with about as many small photos as eight cores can decode.
_CORES_FOR_EACH = 8
_MOST = 8


def routers_per_node(options: ServerOptions, cores: int) -> int:
    usual = 1 if options.routers == "one" else min(_MOST, max(1, cores // _CORES_FOR_EACH))
    return options.routers_per_node or usual


def own_part(options: ServerOptions) -> ServerOptions:
    """Gives one router an equal part of the node's limits, so that routers never need to agree."""
    count = options.routers_per_node or 1
    parts = {
        "max_queue_rows": math.ceil(options.max_queue_rows / count),
        "max_queue_mb": options.max_queue_mb / count,
        "request_memory_mb": request_memory_mb(options, count),
    }
    return options.model_copy(update=parts)


def request_memory_mb(options: ServerOptions, routers: int = 1) -> float:
    """Returns each router's budget. By default, more routers lower it only where memory is short."""
    if options.request_memory_mb:
        return options.request_memory_mb / routers
    memory = hardware.usable_memory() / 2**20
    return min(memory / 2 / routers, 1024 + memory / 16)


def sharing(options: ServerOptions) -> str:
    """Returns the sentence that ends a message about a limit which routers divide."""
    count = options.routers_per_node or 1
    return f" Each of the node's {count} routers has an equal part (--routers-per-node)." if count > 1 else ""
