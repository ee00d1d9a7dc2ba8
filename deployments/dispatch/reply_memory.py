"""The memory of one reply: claimed before its work starts, and corrected as its results arrive."""

import asyncio
from typing import Any

import numpy as np

from deployments.contract.manifest import Endpoint
from deployments.contract.request import Item, ItemResult, Request
from deployments.contract.tensors import count_bytes
from deployments.dispatch.budget import Budget, Claim

# No queue holds enough of these to matter.
_NEGLIGIBLE_BYTES = 128 * 1024
# An array is held as it came, joined, and written. Its JSON is three times as long, in pieces and joined.
_COPIES, _COPIES_AS_JSON = 4, 8
_VALUE_BYTES, _STRING_BYTES = 96, 512
_CLASS_BYTES = 4 * _VALUE_BYTES


class ReplyMemory:
    def __init__(self, budget: Budget, request: Request) -> None:
        self._budget = budget
        self._request = request
        self._copies = _COPIES_AS_JSON if request.as_json else _COPIES
        self._known = self.size = 0
        self.claim: Claim | None = None

    @property
    def is_waiting(self) -> bool:
        return bool(self.claim and self.claim.when_granted)

    def reserve(self, endpoint: Endpoint, items: list[Item]) -> asyncio.Future[None] | None:
        """Claims the memory that the reply is expected to take, or that an earlier attempt has shown.

        Returns a future that ends when it is granted, unless there is too little to claim.
        """
        self.release()
        self.size, expected, row_size = 0, 0, self._row_size(endpoint)
        for item in items:
            item.reply_size = row_size * item.rows
            expected += item.reply_size
        self._check(expected)
        if (size := max(expected, 2 * self._known)) <= _NEGLIGIBLE_BYTES:
            return None
        granted = asyncio.get_running_loop().create_future()
        tag = self._request.tag
        self.claim = self._budget.claim(
            tag, size, lambda: None if granted.done() else granted.set_result(None)
        )
        return granted

    def _row_size(self, endpoint: Endpoint) -> int:
        """Estimates one row's part of the reply from the model's signature."""
        readout, outputs = endpoint.readout, endpoint.signature.outputs
        if self._request.raw or readout.kind == "raw":
            return self._copies * sum(
                each.row_elements * each.numpy_dtype.itemsize for each in outputs.values()
            )
        if readout.kind == "classes" and readout.threshold is None and readout.tensor:
            return min(self._request.top_k, outputs[readout.tensor].row_elements) * _CLASS_BYTES
        return 0

    def add(self, answer: ItemResult) -> bool:
        """Counts an item's result. Returns False if the reply has outgrown its claim and there is no room.

        The request must then start again: two that held their claims while they waited would deadlock.
        """
        self.size += _weight(answer.predictions, self._copies)
        if self.size <= (self.claim.size if self.claim else _NEGLIGIBLE_BYTES):
            return True
        self._check(self.size)
        self._known = self.size
        self.claim = self.claim or Claim(self._budget, self._request.tag, 0, None)
        return self._budget.resize(self.claim, self.size)

    def release(self) -> None:
        if self.claim:
            self.claim.release()
        self.claim = None

    def _check(self, size: int) -> None:
        if size <= self._budget.limit:
            return
        request, cure = self._request, "Send less at once"
        if not request.raw and request.top_k > 100:
            cure += ", lower top_k"
        elif request.as_json:
            cure += ", ask for a binary reply (format=npy, or gRPC)"
        raise self._budget.refusal("The reply", size, cure)


def _weight(value: Any, copies: int) -> int:
    """Estimates a value's memory, taking a list's entries to be like its first."""
    if isinstance(value, dict):
        return _VALUE_BYTES + sum([_weight(each, copies) for each in value.values()])
    if isinstance(value, list):
        return len(value) * _weight(value[0], copies) if value else 0
    if isinstance(value, np.ndarray):
        return copies * count_bytes({"": value}) + (
            _STRING_BYTES * value.size if value.dtype == object else 0
        )
    return _VALUE_BYTES + (3 * len(value) if isinstance(value, str) else 0)
