"""An endpoint that says "4" at once, or after a second under /slow. `GET /served` gives its statistics."""

import asyncio
import json
import re
import socket
import time
from typing import Any

import uvloop

_HEAD = {"id": "c", "created": 0, "model": "instant"}
_USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
_MESSAGE = {"role": "assistant", "content": "4"}


def _response(body: str, kind: str = "application/json") -> bytes:
    return f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def _event(choices: list[dict[str, Any]], **fields: Any) -> str:
    return (
        f"data: {json.dumps({**_HEAD, 'object': 'chat.completion.chunk', 'choices': choices, **fields})}\n\n"
    )


_CHOICE = {"index": 0, "message": _MESSAGE, "finish_reason": "stop"}
WHOLE = _response(json.dumps({**_HEAD, "object": "chat.completion", "choices": [_CHOICE], "usage": _USAGE}))
STREAM = _response(
    _event([{"index": 0, "delta": _MESSAGE, "finish_reason": None}])
    + _event([{"index": 0, "delta": {}, "finish_reason": "stop"}])
    + _event([], usage=_USAGE)
    + "data: [DONE]\n\n",
    "text/event-stream",
)


class Connection(asyncio.Protocol):
    served = 0
    first = last = 0.0

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.buffer = b""

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        head, blank, body = self.buffer.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not blank or len(body) < int(length[1] if length else 0):
            return
        self.buffer = b""
        if head.startswith(b"GET /served"):
            self.transport.write(
                _response(json.dumps([Connection.served, Connection.last - Connection.first]))
            )
            Connection.served, Connection.first = 0, 0.0
        elif head.startswith(b"GET"):
            self.transport.write(_response('{"object": "list", "data": []}'))
        else:
            Connection.first = Connection.first or time.monotonic()
            response = STREAM if re.search(rb'"stream": ?true', body) else WHOLE
            if head.startswith(b"POST /slow"):
                asyncio.get_running_loop().call_later(1, self.reply, response)
            else:
                self.reply(response)

    def reply(self, response: bytes) -> None:
        Connection.served, Connection.last = Connection.served + 1, time.monotonic()
        self.transport.write(response)


async def serve() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    server = await asyncio.get_running_loop().create_server(Connection, sock=listener, backlog=8192)
    print(listener.getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve())
