import asyncio
import math

import pytest


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    """Threads and the real clock would make a seed's history depend on timing."""

    async def at_once(function, *arguments):
        return function(*arguments)

    monkeypatch.setattr(asyncio, "to_thread", at_once)
    monkeypatch.setattr("deployments.evaluation.holdout._LISTING_SHARE", math.inf)
