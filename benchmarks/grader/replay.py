"""Serves recorded AIME completions from loopback, and has `envyard eval aime` score them."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any


def replayed_score(cases: list[dict[str, Any]]) -> int:
    """The cases have no problem texts, so each stands as its number, with its gold answer."""

    class Recording(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            case = cases[int(request["messages"][-1]["content"].split()[0])]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": case["completion"]}}]}).encode())

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Recording) as server, TemporaryDirectory() as scratch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        path = Path(scratch, "problems.json")
        path.write_text(json.dumps([{"problem": i, "answer": case["gold"]} for i, case in enumerate(cases)]))
        flags = [
            "-m",
            "recorded",
            "-b",
            f"http://127.0.0.1:{server.server_port}/v1",
            "-n",
            "-1",
            "-r",
            "1",
            "-c",
            "4",
        ]
        command = [sys.executable, "-m", "envyard", "eval", "aime", *flags, "--no-save", "--json"]
        done = subprocess.run(
            [*command, "-a", json.dumps({"path": str(path)})], capture_output=True, check=True
        )
        server.shutdown()
    return round(float(json.loads(done.stdout)["avg_metrics"]["acc"]) * len(cases))
