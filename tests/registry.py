"""A stand-in for a schema registry: the two calls of its REST API that a writer and a reader make."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Registry:
    def __init__(self):
        self.schemas, self.subjects, self.status = [], set(), 200
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                schema = {"schema": body["schema"], "schemaType": body.get("schemaType", "AVRO")}
                if schema not in registry.schemas:
                    registry.schemas.append(schema)
                registry.subjects.add(self.path.split("/")[2])
                self.answer({"id": registry.schemas.index(schema) + 1})

            def do_GET(self):
                path = self.path.partition("?")[0]
                self.answer(registry.schemas[int(path.rpartition("/")[2]) - 1] if "/ids/" in path else [])

            def answer(self, content):
                refusal = {"error_code": registry.status, "message": "not now"}
                body = json.dumps(content if registry.status == 200 else refusal).encode()
                self.send_response(registry.status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
