"""Sees every request begin and end, whatever its protocol."""

import json
import logging
import logging.handlers
import time
from datetime import UTC, datetime

from deployments.contract.errors import TagserveError, cause_of
from deployments.contract.table import Table
from deployments.router.monitoring.metrics import Labels, Tally, labels_of
from deployments.router.monitoring.trace import CURRENT, Trace, request_id

# A version's last figures stay long enough to be scraped.
_FORGET_AFTER_SECONDS = 600


class Monitor:
    def __init__(self, access_log: str | None = None) -> None:
        self.tally = Tally()
        self._seen: dict[Labels, float] = {}
        try:
            # This handler follows the file when logrotate moves it.
            self._log = logging.handlers.WatchedFileHandler(access_log) if access_log else None
        except OSError as error:
            message = f"The access log can't be written: {cause_of(error)}. Choose another file."
            raise TagserveError("unavailable", message) from None

    def begin(
        self, protocol: str, route: str, client: str | None = None, offered_id: bytes | None = None
    ) -> Trace:
        trace = Trace(protocol, route, client, request_id(offered_id))
        CURRENT.set(trace)
        return trace

    def end(self, trace: Trace) -> None:
        seconds = time.monotonic() - trace.start
        if trace.tag or trace.outcome in ("unknown_model", "unauthenticated"):
            self.tally.count(trace, seconds)
        if self._log:
            self._log.handle(logging.makeLogRecord({"msg": _log_line(trace, seconds)}))
        trace.result = None  # the connection's next timer keeps this trace, and need not keep that

    def forget_old_versions(self, table: Table, now: float) -> None:
        present = [labels_of(None, None)]
        for tag, entry in table.models.items():
            present += [labels_of(tag, None), *(labels_of(tag, each.version) for each in entry.versions)]
        self._seen = (
            {key[1][:2]: now for key in self.tally.figures} | self._seen | dict.fromkeys(present, now)
        )
        self._seen = {labels: at for labels, at in self._seen.items() if now - at < _FORGET_AFTER_SECONDS}
        self.tally.forget(set(self._seen))


def _log_line(trace: Trace, seconds: float) -> str:
    """No key, query or body is in it, and JSON's escapes keep a caller's text on its own line."""
    stages = trace.result.seconds if trace.result else {}
    return json.dumps(
        {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": trace.id,
            "protocol": trace.protocol,
            "route": trace.route[:300],
            "client": trace.client,
            "model": trace.tag,
            "version": trace.version,
            "outcome": trace.outcome,
            "images": trace.result.rows if trace.result else 0,
            "ms": {name: round(value * 1000, 2) for name, value in (stages | {"total": seconds}).items()},
        }
    )
