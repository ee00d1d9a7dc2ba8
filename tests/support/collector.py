"""An OpenTelemetry collector on loopback, over HTTP and gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services, self.calls = [], set(), 0
        self.answers = threading.Event()
        self.answers.set()

    def Export(self, request, context=None):
        self.calls += 1
        self.answers.wait(120)
        for each in request.resource_spans:
            self.services |= {
                pair.value.string_value for pair in each.resource.attributes if pair.key == "service.name"
            }
            self.spans += [span for scope in each.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Its spans by name, once the request's own has come, which ends last."""
        spans = {span.name: span for span in self.spans if span.trace_id.hex() == trace_id}
        return spans if any(name.startswith("predict") for name in spans) else None


@contextmanager
def collecting():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    over_grpc = grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(collector, over_grpc)
    collector.grpc_url = f"http://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        over_grpc.start()
        try:
            yield collector
        finally:
            collector.answers.set()
            over_grpc.stop(0)
            server.shutdown()
