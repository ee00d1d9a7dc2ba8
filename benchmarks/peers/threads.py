"""A threaded server that calls `model.predict()`: usage: MODEL PORT"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import keras
import numpy as np

from benchmarks.peers.shared import preprocess, reply

model = keras.models.load_model(sys.argv[1])
model.predict(np.zeros((1, 224, 224, 3), np.float32), verbose=0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._send(b"{}")

    def do_POST(self) -> None:
        pixels = preprocess(self.rfile.read(int(self.headers["content-length"])))
        self._send(json.dumps(reply(model.predict(pixels[None], verbose=0)[0])).encode())

    def _send(self, body: bytes) -> None:
        self.send_response_only(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
