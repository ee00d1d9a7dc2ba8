"""How many routers a node has, and what each may hold."""

import pytest

from deployments.contract.options import ServerOptions
from deployments.dispatch.node_limits import own_part, routers_per_node
from deployments.machine import hardware


@pytest.mark.parametrize(
    ("options", "cores", "count"),
    [
        ({}, 2, 1),
        ({}, 15, 1),
        ({}, 48, 6),
        ({}, 256, 8),
        ({"routers": "one"}, 48, 1),
        ({"routers_per_node": 3}, 2, 3),
    ],
)
def test_the_number_follows_the_cores(options, cores, count):
    assert routers_per_node(ServerOptions(models="m", **options), cores) == count


def test_together_they_keep_to_the_limits():
    whole = ServerOptions(
        models="m", routers_per_node=4, max_queue_rows=3, max_queue_mb=100, request_memory_mb=800
    )
    part = own_part(whole)
    assert (part.max_queue_rows, part.max_queue_mb, part.request_memory_mb) == (1, 25, 200)


@pytest.mark.parametrize(("routers", "each_mb"), [(1, 2048), (4, 2048), (8, 1024)])
def test_more_routers_lower_the_usual_memory_only_where_it_is_short(monkeypatch, routers, each_mb):
    monkeypatch.setattr(hardware, "usable_memory", lambda: 16 * 2**30)
    assert own_part(ServerOptions(models="m", routers_per_node=routers)).request_memory_mb == each_mb
