"""Sees every request begin and end, whatever its protocol."""

import json
import logging
import logging.handlers
import sys
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from deployments.contract.errors import HTTP_STATUS, TagserveError, cause_of
from deployments.contract.table import Table
from deployments.machine.logs import Background
from deployments.monitoring.metrics import MetricLabels, MetricsRecorder, labels_of
from deployments.monitoring.trace import CURRENT, Trace, request_id

if TYPE_CHECKING:
    from deployments.monitoring.spans import Spans

logger = logging.getLogger(__name__)

# By HTTP status. Any other failure is the caller's own.
_LEVELS = {429: logging.WARNING, 503: logging.WARNING, 504: logging.WARNING, 500: logging.ERROR}
# A version's last metrics stay long enough to be scraped.
_FORGET_AFTER_SECONDS = 600


class _AccessFile(logging.handlers.WatchedFileHandler):
    """Follows the file when logrotate moves it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # opening it again is outside the handler's own guard
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        cause = getattr(sys.exception(), "strerror", None)
        logger.error("The access log can't be written, so its lines are lost: %s.", cause)


class Monitor:
    def __init__(self, access_log: str | None = None, spans: "Spans | None" = None) -> None:
        self.recorder, self._spans = MetricsRecorder(), spans
        self._seen: dict[MetricLabels, float] = {}
        try:
            self._log = Background(_AccessFile(access_log)) if access_log else None
        except OSError as error:
            message = f"The access log can't be written: {cause_of(error)}. Choose another file."
            raise TagserveError("unavailable", message) from None

    def begin(
        self,
        protocol: str,
        route: str,
        client: str | None = None,
        offered_id: bytes | None = None,
        headers: Mapping[Any, bytes] | None = None,
    ) -> Trace:
        trace = Trace(protocol, route, client, request_id(offered_id), headers)
        CURRENT.set(trace)
        return trace

    def end(self, trace: Trace) -> None:
        seconds = time.monotonic() - trace.start
        if trace.tag or trace.outcome in ("unknown_model", "unauthenticated"):
            self.recorder.count(trace, seconds)
            if self._spans:
                self._spans.record(trace, seconds)
        if self._log:
            self._log.handle(logging.makeLogRecord({"msg": _log_line(trace, seconds)}))
        _log_failure(trace)
        trace.release()
        # The connection's next timer keeps this trace, and need not keep those.
        trace.result = trace.error = trace.headers = None

    def flush(self) -> None:
        if self._log:
            self._log.flush()
        if self._spans:
            self._spans.flush()

    def forget_old_versions(self, table: Table, now: float) -> None:
        present = [labels_of(None, None)]
        for tag, entry in table.models.items():
            present += [labels_of(tag, None), *(labels_of(tag, each.version) for each in entry.versions)]
        self._seen = (
            {key[1][:2]: now for key in self.recorder.metrics} | self._seen | dict.fromkeys(present, now)
        )
        self._seen = {labels: at for labels, at in self._seen.items() if now - at < _FORGET_AFTER_SECONDS}
        self.recorder.forget(set(self._seen))


def _log_failure(trace: Trace) -> None:
    """Logs the request's error, or that of the first of its images that failed."""
    error, result, what = trace.error, trace.result, "failed"
    if error is None and result and result.rows < len(result.predictions):
        error = next((each for each in result.predictions if isinstance(each, TagserveError)), None)
        what = "had an image that failed"
    if error is None:
        return
    code = error.code if isinstance(error, TagserveError) else "internal"
    level = _LEVELS.get(HTTP_STATUS[code], logging.INFO)
    about = {"model": trace.tag, "version": trace.version, "request_id": trace.id, "outcome": code}
    bug = None if isinstance(error, TagserveError) else error
    logger.log(level, "%s %s: %s", trace.route[:300], what, str(error)[:1000], exc_info=bug, extra=about)


def _log_line(trace: Trace, seconds: float) -> str:
    """Writes an access log line, with no key, query or body. JSON keeps a caller's text on one line."""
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
