"""Raw TCP frames, written from the manual rather than with the server's code."""

import json
import struct


def frame(number, tag, payload):
    return struct.pack(">IHI", number, len(tag.encode()), len(payload)) + tag.encode() + payload


def next_reply(stream):
    """(id, status, JSON), or None once the server has closed the connection."""
    if not (header := stream.read(10)):
        return None
    number, status, length = struct.unpack(">IHI", header)
    return number, status, json.loads(stream.read(length))


def all_replies(stream):
    return list(iter(lambda: next_reply(stream), None))
