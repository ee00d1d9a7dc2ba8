"""What is known about the request that the current task serves."""

import itertools
import os
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from deployments.contract.access import REQUEST_ID
from deployments.contract.errors import TagserveError
from deployments.contract.request import Result

GONE = "caller_gone"

_PREFIX, _NUMBERS = os.urandom(6).hex(), itertools.count(1)


class ReplyClaim(Protocol):
    """The memory that a reply holds until its protocol has sent it."""

    def shrink_to(self, size: float) -> None: ...

    def release(self) -> None: ...


@dataclass(slots=True)
class Trace:
    protocol: str
    route: str
    client: str | None = None
    id: str = ""
    headers: Mapping[Any, bytes] | None = None
    """Where the caller's own trace may be named."""
    start: float = field(default_factory=time.monotonic)
    tag: str | None = None
    """Only ever a tag that exists, and only for predictions."""
    version: int | None = None
    result: Result | None = None
    outcome: str = "ok"
    error: Exception | None = None
    claim: ReplyClaim | None = None

    def release(self) -> None:
        if self.claim:
            self.claim.release()
        self.claim = None

    def fail(self, error: Exception) -> TagserveError:
        """Records an error, and returns it as the caller may see it: only the log shows a bug's details."""
        self.error = error
        if not isinstance(error, TagserveError):
            error = TagserveError("internal", f"The server failed on request {self.id}. Its log says why.")
        self.outcome = error.code
        return error

    def server_timing(self) -> str:
        total = 1000 * (time.monotonic() - self.start)
        if self.result is None:
            return f"total;dur={total:.2f}"
        stages, steps = self.result.seconds, ""
        for number, (_, seconds) in enumerate(self.result.steps, 1):
            steps += f"step{number};dur={1000 * seconds:.2f}, "
        return (
            f"read;dur={1000 * stages['read']:.2f}, queue;dur={1000 * stages['queue']:.2f}, "
            f"decode;dur={1000 * stages['decode']:.2f}, engine;dur={1000 * stages['engine']:.2f}, "
            f"{steps}total;dur={total:.2f}, batch;desc={self.result.batch_rows}"
        )


CURRENT: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    return CURRENT.get(None) or Trace("", "")


def request_id(offered: bytes | None) -> str:
    """Returns the caller's own id if it is safe to repeat in a header and a log, or else a new one."""
    return offered.decode() if offered and REQUEST_ID.fullmatch(offered) else f"{_PREFIX}-{next(_NUMBERS)}"
