"""The log of each of the server's processes. Writing to it never holds up the thread that does so."""

import json
import logging
import os
import queue
import sys
import textwrap
import threading
import time
from collections import Counter
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from typing import Any

from deployments.contract.options import LogOptions

FIELDS = ("model", "version", "request_id", "outcome")
"""The fields that a log line may have. Pass them in `extra`."""

_MOST_WAITING = 10_000
_LINES_PER_WINDOW, _WINDOW_SECONDS = 5, 10
_FLUSH_SECONDS = 1


def start(options: LogOptions, **about: object) -> None:
    """Sets up this process's log. `about` holds fields to put in every line."""
    # A handler that fails would report it through the log that has just failed, without end.
    logging.raiseExceptions = False
    targets: list[logging.Handler] = [logging.StreamHandler(sys.__stderr__)]
    if options.pipe and os.path.exists(options.pipe):
        targets.append(logging.FileHandler(options.pipe, encoding="utf-8", delay=True))
    for target in targets:
        target.setFormatter(Lines(options.format == "json", about))
    handler = Background(*targets)
    handler.addFilter(Repeats(handler))
    for name in ("deployments", "serve_app"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(options.level.upper())


def flush() -> None:
    """Writes out the lines that still wait. Call it before the process ends."""
    for handler in logging.getLogger("deployments").handlers:
        for repeats in (each for each in handler.filters if isinstance(each, Repeats)):
            repeats.sum_up()
        handler.flush()


class Background(QueueHandler):
    """A handler that writes on a thread of its own, and drops lines when its targets can't keep up."""

    def __init__(self, *targets: logging.Handler) -> None:
        self._waiting: queue.Queue[logging.LogRecord] = queue.Queue(_MOST_WAITING)
        super().__init__(self._waiting)
        QueueListener(self._waiting, *targets).start()

    def prepare(self, record: logging.LogRecord) -> logging.LogRecord:
        return record  # left unformatted, because formatting a traceback reads files

    def flush(self) -> None:
        until = time.monotonic() + _FLUSH_SECONDS
        while self._waiting.unfinished_tasks and time.monotonic() < until:
            time.sleep(0.01)


class Repeats(logging.Filter):
    """Lets a few lines of each kind through, and then says how many more there were."""

    def __init__(self, handler: logging.Handler, seconds: float = _WINDOW_SECONDS) -> None:
        self._handler = handler
        self._seconds = seconds
        self._lock = threading.Lock()
        self._counts: Counter[object] = Counter()
        self._last_dropped: dict[object, logging.LogRecord] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        kind = str(record.msg), *(getattr(record, name, None) for name in ("model", "version", "outcome"))
        with self._lock:
            if not self._counts:
                timer = threading.Timer(self._seconds, self.sum_up)
                timer.daemon = True
                timer.start()
            self._counts[kind] += 1
            if (passes := self._counts[kind] <= _LINES_PER_WINDOW) is False:
                self._last_dropped[kind] = record
        return passes

    def sum_up(self) -> None:
        with self._lock:
            counts, dropped = self._counts, self._last_dropped
            self._counts, self._last_dropped = Counter(), {}
        for kind, last in dropped.items():
            last.args = counts[kind] - _LINES_PER_WINDOW, self._seconds, last.getMessage()
            last.msg, last.exc_info = "%d more like this in %g s, the last being: %s", None
            self._handler.emit(last)


class Lines(logging.Formatter):
    """Formats a record as text or JSON, so that a caller's text can't start a line of its own."""

    def __init__(self, as_json: bool, about: dict[str, object]) -> None:
        super().__init__()
        self._as_json = as_json
        self._about = about

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        given: dict[str, Any] = self._about | vars(record)
        fields = {name: given[name] for name in FIELDS if given.get(name) is not None}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            line = {"time": when, "level": record.levelname.lower(), **fields, "message": record.getMessage()}
            return json.dumps(line | {"traceback": trace} if trace else line)
        pairs = (f"{name}={json.dumps(each) if ' ' in str(each) else each}" for name, each in fields.items())
        text = " ".join([when, record.levelname, *pairs, record.getMessage()])
        first, *rest = map(_printable, [*text.split("\n"), *trace.splitlines()])
        return "\n".join([first, *(textwrap.indent(each, "    ") for each in rest)])


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
