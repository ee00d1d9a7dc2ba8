import json
import logging

from deployments.machine.logs import Lines

FORGED = "bad name\n2026-01-01T00:00:00.000+00:00 ERROR forged\r\x1b[2J"


def formatted(as_json):
    record = logging.makeLogRecord({"msg": FORGED, "levelname": "INFO", "created": 0, "request_id": "r1"})
    return Lines(as_json, {"model": "my cats", "version": 2}).format(record)


def test_a_caller_s_text_starts_no_line_and_moves_no_cursor():
    assert formatted(False).splitlines() == [
        '1970-01-01T00:00:00.000+00:00 INFO model="my cats" version=2 request_id=r1 bad name',
        "    2026-01-01T00:00:00.000+00:00 ERROR forged\\r\\x1b[2J",
    ]
    (line,) = formatted(True).splitlines()
    assert json.loads(line)["message"] == FORGED
