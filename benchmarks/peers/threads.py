"""A thread for each connection, which calls `model.predict()` or a traced function, by the path."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.peers import shared

model = shared.keras_model()
ENGINES = {
    "/keras": lambda batch: model.predict(batch, verbose=0),
    "/predict": shared.tensorflow_engine(model),
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def do_POST(self) -> None:
        image = self.rfile.read(int(self.headers["content-length"]))
        body = json.dumps(shared.answer(ENGINES[self.path], [image])[0]).encode()
        self.send_response_only(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", shared.PORT), Handler).serve_forever()
