"""Triton's statistics, with more than one router."""

import json
from dataclasses import replace
from unittest.mock import AsyncMock

from deployments.contract.request import Request
from deployments.router.protocols.open_inference.statistics import statistics
from tests.support.echo import Echo


def test_the_routers_metrics_are_summed():
    echo = Echo()
    for data in ([1], []):
        tensor = {"name": "x", "datatype": "INT8", "shape": [1], "data": data}
        echo.post("/v2/models/int8/infer", json.dumps({"inputs": [tensor]}).encode())

    def asked(*routers):
        metrics = AsyncMock(return_value=dict.fromkeys(routers, echo.core.monitor.recorder.metrics))
        core = replace(echo.core, supervisor=AsyncMock(metrics=metrics))
        (model,) = echo.run(statistics(core, Request("int8")))["model_stats"]
        return model

    one, two = asked("a"), asked("a", "b")
    assert (one["inference_count"], two["inference_count"]) == (1, 2)
    assert two["inference_stats"]["success"] == {
        "count": 2,
        "ns": 2 * one["inference_stats"]["success"]["ns"],
    }
    assert two["inference_stats"]["fail"] == {"count": 2}
