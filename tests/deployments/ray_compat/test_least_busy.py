"""The choice of replica, through the hooks that Serve calls."""

import asyncio
from collections import Counter
from types import SimpleNamespace

from ray.serve.request_router import PendingRequest

from deployments.ray_compat.least_busy import LeastBusy


class Cards:
    def __init__(self, names):
        self.replicas = [SimpleNamespace(replica_id=name) for name in names]
        self.router = LeastBusy(SimpleNamespace(app_name="app", name="Model"), SimpleNamespace(value="test"))

    async def choose(self):
        request = PendingRequest([], {}, None)
        ranks = await self.router.choose_replicas(self.replicas, request)
        assert len(ranks) == len(self.replicas)  # the rest stand in for one that does not answer
        return request, ranks[0][0].replica_id

    async def send(self):
        request, name = await self.choose()
        request.future.set_result(name)
        self.router.on_send_request(name)
        await asyncio.sleep(0)
        return name

    def finish(self, name):
        self.router.on_request_completed(name, "")


def test_a_burst_evens_out_the_replicas_before_any_of_it_has_left():
    async def run():
        cards = Cards("abc")
        for name in [await cards.send() for _ in range(9)]:
            if name == "b":
                cards.finish(name)
        return Counter([(await cards.choose())[1] for _ in range(6)])

    assert asyncio.run(run()) == {"a": 1, "b": 4, "c": 1}


def test_equals_take_turns_and_a_withdrawn_group_keeps_no_place():
    async def run():
        cards, chosen = Cards("ab"), []
        (await cards.choose())[0].future.cancel()
        await asyncio.sleep(0)
        for _ in range(4):
            chosen.append(await cards.send())
            cards.finish(chosen[-1])
        return Counter(chosen)

    assert asyncio.run(run()) == {"a": 2, "b": 2}
