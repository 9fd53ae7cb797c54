"""A model's endpoint on loopback, whose each request becomes a step of an episode.

It runs in workers, which have only the standard library, so each connection has a thread.
"""

import asyncio
import math
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from secrets import compare_digest, token_hex
from typing import Any, NamedTuple

from envyard.core.plain import dumps, json_safe, loads, oversized
from envyard.core.types import Message, Tools
from envyard.kinds.relay import Relay, check_request
from envyard.policies.apis.served import anthropic, chat, responses

MOST_BYTES = 32 * 2**20  # of a request
_MOST_FROM_A_WORKSPACE = 64  # connections
_APIS = {"completions": chat.CHAT, "responses": responses.RESPONSES, "messages": anthropic.ANTHROPIC}

_Held = dict[str, tuple[list[Message], Tools]]  # conversations, by the id of their last reply
RelayFor = Callable[[str], Relay | None]  # given the model that a request names


class Gateway(NamedTuple):
    base_url: str
    api_key: str


@contextmanager
def open_gateway(relay_for: RelayFor, listener: socket.socket | None = None) -> Iterator[Gateway]:
    """On a new port, or on a listener from inside a workspace. Use it in the episodes' event loop."""
    most_connections = _MOST_FROM_A_WORKSPACE if listener else math.inf
    listener = listener or socket.create_server(("127.0.0.1", 0), backlog=4096)
    loop, connections = asyncio.get_running_loop(), set[socket.socket]()
    gateway = Gateway(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", f"envyard-{token_hex(16)}")

    held: _Held = {}

    def serve(connection: socket.socket) -> None:
        with connection, suppress(OSError, CancelledError, RuntimeError):  # either end has gone
            _Handler(connection, relay_for, loop, gateway.api_key, held)
        connections.discard(connection)

    def accept() -> None:
        with suppress(OSError):
            connection, _ = listener.accept()
            if len(connections) >= most_connections:
                return connection.close()
            connections.add(connection)
            connection.setblocking(True)
            threading.Thread(target=serve, args=[connection], daemon=True).start()
        return None

    with listener:
        listener.setblocking(False)
        loop.add_reader(listener, accept)
        try:
            yield gateway
        finally:
            loop.remove_reader(listener)
            for connection in list(connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def _continued(
    earlier: tuple[list[Message], Tools], news: list[Message], tools: Tools
) -> tuple[list[Message], Tools]:
    """A system prompt or tools that are sent again take the place of the earlier ones."""
    history = earlier[0]
    if news and news[0]["role"] == "system":
        history, news = [news[0], *history[history[0]["role"] == "system" :]], news[1:]
    return history + news, tools or earlier[1]


class _Handler(BaseHTTPRequestHandler):
    """Answers one request."""

    disable_nagle_algorithm = True

    def __init__(
        self,
        connection: socket.socket,
        relay_for: RelayFor,
        loop: asyncio.AbstractEventLoop,
        key: str,
        held: _Held,
    ) -> None:
        self._relay_for, self._loop, self._key, self._held = relay_for, loop, key, held
        super().__init__(connection, ("127.0.0.1", 0), None)  # type: ignore[arg-type]

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        model = {"id": "envyard", "object": "model", "type": "model", "created": 0, "owned_by": "envyard"}
        if self._last_word() == "models":
            return self._send(200, dumps({"object": "list", "data": [model], "has_more": False}))
        return self._refuse(404, "There is no such route.")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not (length.isascii() and length.isdigit()):
            return self._refuse(411, "A request needs a Content-Length.")
        if len(length) > 12 or int(length) > MOST_BYTES:
            self._refuse(413, f"A request may have at most {MOST_BYTES // 2**20} MB.")
            while self.rfile.read1(1 << 16):  # or the client would see a reset, and not the reason
                pass
            return None
        data = self.rfile.read(int(length))
        keys = (
            self.headers.get("x-api-key", ""),
            self.headers.get("Authorization", "").removeprefix("Bearer "),
        )
        if not any(compare_digest(key.encode(), self._key.encode()) for key in keys):
            return self._refuse(401, "That is not this episode's key.")
        if self._last_word() == "count_tokens":  # no more than a guess
            return self._send(200, dumps({"input_tokens": len(data) // 4}))
        return self._answer(data)

    def _last_word(self) -> str:
        return self.path.partition("?")[0].rstrip("/").rpartition("/")[2]

    def _answer(self, data: bytes) -> None:
        if not (api := _APIS.get(self._last_word())):
            return self._refuse(404, "Only Chat Completions, Responses and Messages are served.")
        try:
            body = loads(data)
            if why := oversized(body):
                raise ValueError(why)
            messages, tools = api.read(body := json_safe(body))
            if earlier := api.previous and api.previous(body):
                messages, tools = _continued(self._held[earlier], messages, tools)
            check_request(messages, tools)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            return self._refuse(400, f"The request cannot be read: {error!r:.300}")
        reply = None
        if relay := self._relay_for(str(body.get("model"))):
            reply = asyncio.run_coroutine_threadsafe(relay.ask(messages, tools), self._loop).result()
        if reply is None:  # which an agent takes as the cue to stop
            return self._refuse(
                400, "This model's maximum context length is reached.", "context_length_exceeded"
            )
        whole = api.write(reply, body)
        if api.previous:
            self._held[whole["id"]] = [*messages, reply.message], tools
        if not body.get("stream"):
            return self._send(200, dumps(whole))
        stream = b"".join(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), dumps(event))
            if "type" in event
            else b"data: %b\n\ndata: [DONE]\n\n" % dumps(event)
            for event in api.events(whole)
        )
        return self._send(200, stream, "text/event-stream")

    def _refuse(self, status: int, message: str, code: str | None = None) -> None:
        # In OpenAI's order: some clients know an overflow by the first bytes of the body.
        error = {"message": message, "type": "invalid_request_error", "code": code}
        self._send(status, dumps({"error": error, "type": "error"}))

    def _send(self, status: int, content: bytes, kind: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
