"""A stand-in for Google Cloud Storage, as it answers credentials that may read only team/models/*."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_ALLOWED = "models/"


class _Storage(BaseHTTPRequestHandler):
    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        query, name = dict(parse_qsl(url.query)), unquote(url.path.partition("/b/team/o/")[2])
        if not (name or query.get("prefix", "")).startswith(_ALLOWED):
            return self.reply(403, {"error": {"code": 403, "message": "The caller does not have access."}})
        if not name:
            return self.reply(200, self.listing(query["prefix"]))
        if name not in objects:
            return self.reply(404, {"error": {"code": 404, "message": "No such object."}})
        if query.get("alt") != "media":
            return self.reply(200, self.described(name))
        first, _, last = self.headers.get("range", "bytes=0-").removeprefix("bytes=").partition("-")
        return self.reply(200, objects[name][int(first) : int(last) + 1 if last else None])

    def listing(self, prefix):
        rests = [name.removeprefix(prefix) for name in self.server.objects if name.startswith(prefix)]
        return {
            "items": [self.described(prefix + rest) for rest in rests if "/" not in rest],
            "prefixes": sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in rests if "/" in rest}),
        }

    def described(self, name):
        size = str(len(self.server.objects[name]))
        return {"kind": "storage#object", "bucket": "team", "name": name, "size": size, "generation": "1"}

    def reply(self, status, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response_only(status)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


@contextmanager
def bucket(objects):
    """Yields the variables that lead to it. With them, gcsfs looks for no credentials on the network."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Storage) as server:
        server.objects = objects
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            yield {"STORAGE_EMULATOR_HOST": address, "FSSPEC_GS_TOKEN": "anon", "FSSPEC_GCS_TOKEN": "anon"}
        finally:
            server.shutdown()
