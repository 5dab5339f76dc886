"""A collector on loopback that takes OTLP over gRPC and over HTTP, and decodes it with the official classes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service_grpc

from support.processes import wait_for


def attributes(message):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes}


class OtlpReceiver(service_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports = exports = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
                body = self.rfile.read(int(self.headers["content-length"]))
                exports.append(service.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        service_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self.http_url = f"http://127.0.0.1:{self._http.server_port}/v1/traces"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        self.exports.append(request)
        return service.ExportTraceServiceResponse()

    def spans(self):
        resources = [resource for export in list(self.exports) for resource in export.resource_spans]
        return [span for resource in resources for scope in resource.scope_spans for span in scope.spans]

    def trace_of(self, request_id):
        """Wait for a request's own span, which is sent last. Return it, and a function that lists a span's children."""
        (root,) = wait_for(lambda: [s for s in self.spans() if attributes(s).get("gen_ai.request.id") == request_id])
        spans = [span for span in self.spans() if span.trace_id == root.trace_id]
        return root, lambda parent: [span for span in spans if span.parent_span_id == parent.span_id]
