"""Remembers the inputs that crash a model's process."""

import asyncio
import hashlib
import pickle
from collections import deque

from deployments.contract.errors import TagserveError
from deployments.contract.request import Item
from deployments.dispatch.offload import offload_if_large

_REMEMBERED = 256


class Killers:
    def __init__(self) -> None:
        self._digests: deque[tuple[int, bytes]] = deque(maxlen=_REMEMBERED)
        """With the size of each, so that hardly any other input needs hashing."""

    def add(self, item: Item) -> asyncio.Future[None]:
        async def add() -> None:
            self._digests.append((item.size, await offload_if_large(item.size, _digest, item)))

        self._adding = asyncio.ensure_future(add())
        return self._adding

    async def among(self, items: list[Item]) -> set[int]:
        """Their places."""
        if not self._digests:
            return set()
        known = set(self._digests)
        sizes = {size for size, _ in known}
        alike = {place: item for place, item in enumerate(items) if item.size in sizes}
        return await offload_if_large(
            sum(item.size for item in alike.values()),
            lambda: {place for place, item in alike.items() if (item.size, _digest(item)) in known},
        )


def killer_error() -> TagserveError:
    message = "This input has crashed the model's process each time it ran, so it is refused."
    return TagserveError("model_error", f"{message} The replica's log may say why.")


def _digest(item: Item) -> bytes:
    payload = item.payload if isinstance(item.payload, bytes) else pickle.dumps(item.payload)
    return hashlib.sha256(payload).digest()
