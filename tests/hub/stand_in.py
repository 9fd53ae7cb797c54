"""The Prime hub's routes that `prime` uses, and a package index, on loopback."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (method, path, JSON body)
        self.files = {}
        self.versions = {}  # by name, each a list of what was posted
        self.hashes = set()  # (route, content hash), from the moment that an upload is announced
        self.broken = None  # a pattern of the paths that fail
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def posted(self, suffix):
        return [body for method, path, body in self.requests if method == "POST" and path.endswith(suffix)]

    def answer(self, method, path, body):
        path = path.removeprefix("/api/v1")
        if self.broken and re.search(self.broken, path):
            return 400, {"detail": "Broken"}
        if found := re.fullmatch(r"/files/(.+)", path):
            if method == "PUT":
                self.files[found[1]] = body
            return (200, self.files[found[1]]) if found[1] in self.files else (404, "")
        if found := re.fullmatch(r"/simple/(.+)/", path):
            names = [name for name in self.files if name.startswith(found[1].replace("-", "_") + "-")]
            return 200 if names else 404, "".join(f'<a href="/files/{name}">{name}</a>' for name in names)
        if path == "/environmentshub/resolve":
            created = body["name"] not in self.versions
            self.versions.setdefault(body["name"], [])
            return 200, {"data": {"id": body["name"], "owner": {"name": "me"}, "created": created}}
        if found := re.fullmatch(r"/environmentshub/([^/]+)/(wheels|versions)", path):
            if (path, body["content_hash"]) in self.hashes:
                return 409, {"detail": "A version with this content hash already exists"}
            self.hashes.add((path, body["content_hash"]))
            self.versions[found[1]] += [body] * (found[2] == "versions")
            return 200, {
                "data": {"wheel_id": 1, "version_id": 1, "upload_url": f"{self.url}/files/{body['filename']}"}
            }
        if found := re.fullmatch(r"/environmentshub/me/([^/]+)/@(.+)", path):
            for version in reversed(self.versions.get(found[1], [])):
                if found[2] in ("latest", version["semantic_version"]):
                    return 200, {
                        "data": version
                        | {"id": found[1], "package_url": f"{self.url}/files/{version['filename']}"}
                    }
        if path.startswith("/evaluations/") or path.endswith("/finalize"):
            return 200, {"evaluation_id": "1", "data": {"success": True}}
        return 404, {"detail": "Environment not found"}


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "POST":
            body = json.loads(body or "{}")
        self.server.requests.append((self.command, self.path, body))
        status, reply = self.server.answer(self.command, self.path, body)
        kind = {dict: "application/json", str: "text/html", bytes: "application/octet-stream"}[type(reply)]
        data = (
            reply
            if isinstance(reply, bytes)
            else (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        )
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def log_message(self, *_):
        pass
