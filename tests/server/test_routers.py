"""Several routers on one port."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.images import png
from tests.support.servers import Server, alive, wait_until


@pytest.mark.slow
def test_two_routers_share_callers_limits_and_metrics_and_both_drain(gated):
    def ask(_=None):
        """On a new connection. A request's id starts with its router's own prefix."""
        reply = httpx.post(
            f"{server.url}/predict/m", content=png(0), trust_env=False, verify=False, timeout=120
        )
        return reply.status_code, reply.headers["x-request-id"].partition("-")[0]

    def both_have_answered():
        answered.update(pool.map(ask, range(4)))
        counts.append(server.metric("images_total"))
        return len(answered) == 2

    flags = ["--routers-per-node", 2, "--max-queue-rows", 8, "--no-dashboard"]
    with Server(gated / "models", *flags) as server, ThreadPoolExecutor(64) as pool:
        answered, counts, family = Counter(), [], server.family()
        wait_until(both_have_answered)
        assert {status for status, _ in answered} == {200} and counts == sorted(counts)
        wait_until(lambda: server.metric("images_total") == answered.total())
        assert server.get("/models").json()["dashboard"] is None
        assert not [each for each in alive(family) if "ServeHead" in " ".join(each.cmdline())]

        (gated / "gate").touch()
        try:
            calls = []
            while server.metric("queue_depth") < 8:
                assert len(calls) < 2000
                calls += [pool.submit(ask) for _ in range(8)]
            wait_until(lambda: sum(not each.done() for each in calls) == 8)
            server.process.terminate()
        finally:
            (gated / "gate").unlink()
        results = Counter(each.result() for each in calls)
        assert [results[key] for key in answered] == [4, 4]
        assert {status for status, _ in results} <= {200, 429}
        assert server.process.wait(60) == 0 and not alive(family)
