"""An OAuth authorization server and the small MCP server that it protects, in a thread of the test's process."""

import base64
import hashlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2

CLIENT_ID, CLIENT_SECRET = "known-client", "known-secret-value"
TOOLS = [
    {"name": name, "inputSchema": schema, "annotations": {"readOnlyHint": name == "get"}}
    for schema in [{"type": "object", "properties": {"id": {"type": "integer"}}}]
    for name in ("get", "create", "admin")
]


def visit(url):
    """Plays the person at the browser, who agrees."""
    httpx2.get(url, follow_redirects=True).raise_for_status()


class OAuthServer(ThreadingHTTPServer):
    """`with OAuthServer(lifetime=3) as server:` serves MCP at `server.url`. `visit(url)` completes a login.

    The tools `get(id)`, `create(id)` and `admin(id)`, which needs the scope `admin`, return their arguments and are
    noted in `calls`. Refresh tokens work once: `refreshes` lists each one presented. `lapse()` ends every login, as
    does reaching `lapse_after` calls. Without `registration`, only CLIENT_ID with CLIENT_SECRET is known. Set
    `drop_refresh` to use up a refresh token without answering, and `token_status` to fail the token endpoint.
    """

    request_queue_size = 128

    def __init__(self, lifetime=3600, registration=True, lapse_after=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.origin = self.issuer = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/mcp"
        self.lifetime, self.registration, self.lapse_after = lifetime, registration, lapse_after
        self.drop_refresh, self.token_status, self.open_to_all = False, None, False
        self.clients = {CLIENT_ID: CLIENT_SECRET}
        self.codes, self.access, self.refresh = {}, {}, {}
        self.calls, self.refreshes, self.issued = [], [], []
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Killed clients are part of the tests."""

    def lapse(self):
        self.access.clear()
        self.refresh.clear()

    def get(self, path, query):
        if path.startswith("/.well-known/oauth-protected-resource"):
            return 200, {"resource": self.url, "authorization_servers": [self.issuer], "scopes_supported": ["tools"]}
        if path == "/.well-known/oauth-authorization-server":
            names = {"authorization": "authorize", "token": "token"}
            names |= {"registration": "register"} if self.registration else {}
            endpoints = {f"{name}_endpoint": f"{self.origin}/{end}" for name, end in names.items()}
            return 200, {"issuer": self.origin, "code_challenge_methods_supported": ["S256"], **endpoints}
        if path == "/authorize" and query["client_id"] in self.clients:
            self.codes[code := secrets.token_hex(8)] = query
            back = urlencode({"code": code, "state": query["state"]})
            return 302, None, {"Location": f"{query['redirect_uri']}?{back}"}
        return 405 if path == "/mcp" else 404, None

    def post(self, path, headers, body):
        scheme, _, credential = headers.get("Authorization", "").partition(" ")
        if path == "/register" and self.registration:
            self.clients[client := secrets.token_hex(8)] = None
            return 201, json.loads(body) | {"client_id": client, "token_endpoint_auth_method": "none"}
        if path == "/token":
            form = dict(parse_qsl(body))
            if scheme == "Basic":
                form["client_id"], form["client_secret"] = base64.b64decode(credential).decode().split(":")
            return self.token(form)
        return self.mcp(credential, json.loads(body)) if path == "/mcp" else (404, None)

    def token(self, form):
        if self.token_status:
            return self.token_status, None
        if self.clients.get(form.get("client_id"), "unknown") != form.get("client_secret"):
            return 401, {"error": "invalid_client"}
        if form["grant_type"] == "authorization_code":
            asked = self.codes.pop(form["code"])
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(b"=")
            scope = asked.get("scope", "") if proof.decode() == asked["code_challenge"] else None
        elif form["grant_type"] == "refresh_token":
            self.refreshes.append(form["refresh_token"])
            scope = self.refresh.pop(form["refresh_token"], None)
            if self.drop_refresh:
                raise ConnectionAbortedError
        else:
            scope = form.get("scope", "")
        if scope is None:
            return 400, {"error": "invalid_grant"}
        access, refresh = f"access-{secrets.token_hex(12)}", f"refresh-{secrets.token_hex(12)}"
        self.access[access], self.refresh[refresh] = (scope, time.time() + self.lifetime), scope
        self.issued += [access, refresh]
        tokens = {"access_token": access, "refresh_token": refresh, "expires_in": self.lifetime}
        return 200, {"token_type": "Bearer", "scope": scope, **tokens}

    def mcp(self, token, message):
        scope, expiry = self.access.get(token, ("", 0))
        challenge = f'Bearer resource_metadata="{self.origin}/.well-known/oauth-protected-resource"'
        if expiry < time.time() and not self.open_to_all:
            return 401, None, {"WWW-Authenticate": challenge}
        params = message.get("params", {})
        match message["method"]:
            case "server/discover":
                result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
            case "tools/list":
                result = {"tools": TOOLS}
            case _:
                if params["name"] == "admin" and "admin" not in scope.split():
                    return 403, None, {"WWW-Authenticate": f'{challenge}, error="insufficient_scope", scope="admin"'}
                self.calls.append({"tool": params["name"], "arguments": params["arguments"]})
                if len(self.calls) == self.lapse_after:
                    self.lapse()
                result = {"content": [], "structuredContent": params["arguments"]}
        return 200, {"jsonrpc": "2.0", "id": message["id"], "result": {"resultType": "complete", **result}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.answer(*self.server.get(url.path, dict(parse_qsl(url.query))))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        with self.server.lock:
            answer = self.server.post(urlsplit(self.path).path, self.headers, body)
        self.answer(*answer)

    def answer(self, status, document, headers=None):
        body = b"" if document is None else json.dumps(document).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
