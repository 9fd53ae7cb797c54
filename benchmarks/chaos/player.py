"""The model: an endpoint that knows every answer, numbers its replies, and breaks connections."""

import json
import re
from pathlib import Path
from random import Random
from typing import Any

from aiohttp import web


def right_reward(kind: str, task: int) -> float:
    return (task % 7 != 3) + (kind == "groups")


def _reply(messages: list[dict[str, Any]], mark: str) -> dict[str, Any]:
    number, kind = messages[0]["content"].split()
    task = int(number)
    said = task + (task % 7 == 3)
    if kind == "math":
        answer = f"x^2+{2 * said}x+{said**2}" if task % 10 == 1 else said
        return {"content": f"{mark} The answer is \\boxed{{{answer}}}"}
    if len(messages) == 5:
        return {"content": mark}
    function = {"name": "add", "arguments": json.dumps({"amount": said, "note": mark})}
    return {
        "content": "",
        "tool_calls": [{"id": f"c{len(messages)}", "type": "function", "function": function}],
    }


class Player:
    """With `--seed`, a request's seed tells which rollout and turn it is for."""

    def __init__(self, rng: Random) -> None:
        self.requests: list[tuple[str, int]] = []  # by the number of their reply
        self.asked_again = self.broken = 0
        self.breaks = 0.0  # the share of connections
        self._saved: set[tuple[str, int]] = set()
        self._rng = rng

    async def answer(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        key = body["messages"][0]["content"], body["seed"]
        self.asked_again += key in self._saved
        message = {"role": "assistant"} | _reply(body["messages"], f"[reply-{len(self.requests)}]")
        self.requests.append(key)
        whole = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
        if self._rng.random() >= self.breaks or not request.transport:
            return web.Response(body=whole, content_type="application/json")
        self.broken += 1
        head = f"HTTP/1.1 200 OK\r\nContent-Length: {len(whole)}\r\n\r\n".encode()
        request.transport.write((head + whole)[: self._rng.randrange(len(head + whole))])
        request.transport.close()
        return web.Response()

    def note_saved(self, run: Path) -> None:
        """From now on, count each request for a reply that is on a whole line in the run's folder."""
        for file in run.glob("*.jsonl"):
            for line in file.read_bytes().splitlines():
                try:
                    json.loads(line)
                except ValueError:
                    continue
                self._saved.update(self.requests[int(n)] for n in re.findall(rb"\[reply-(\d+)]", line))
