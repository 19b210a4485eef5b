"""A plain HTTP server."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def echo_server():
    """Echoes each request, or answers with the status that ends its path."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            seen.append(
                {"method": self.command, "path": self.path, "tag": self.headers["x-tag"], "body": body.decode()}
            )
            content = json.dumps(seen[-1]).encode()
            self.send_response(503 if self.path.endswith("503") else 200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.url, server.seen = f"http://127.0.0.1:{server.server_port}", seen
        yield server
        server.shutdown()
