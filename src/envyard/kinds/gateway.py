"""A model's endpoint on loopback, whose each request becomes a step of an episode.

It runs in workers, which have only the standard library, so each connection has a thread.
"""

import asyncio
import math
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from secrets import compare_digest, token_hex
from typing import Any, NamedTuple

from envyard.core.types import Reply
from envyard.kinds.exchanges import Exchange, Exchanges, has_hung_up
from envyard.kinds.relay import RelayEpisode, check_request
from envyard.policies.apis.base import Api, Asked, Json, parts_of
from envyard.policies.apis.serving import FULL, content_of
from envyard.policies.apis.table import APIS
from envyard.util.messages import Message, Tools
from envyard.util.plain import digest, dumps, json_safe, loads, oversized

MOST_BYTES = 32 * 2**20  # of a request
_MOST_FROM_A_WORKSPACE = 64  # connections
_JSON, _STREAM = "application/json", "text/event-stream"
_BEAT = 0.8  # seconds between two signs of life
_LONGEST_SILENCE = 20.0  # seconds before the first, for a client that says how long it waits
_FULL = {"message": FULL, "type": "invalid_request_error", "code": "context_length_exceeded"}

RelayFor = Callable[[str], RelayEpisode | None]  # given the model that a request names


class Gateway(NamedTuple):
    base_url: str
    api_key: str


class _Serving(NamedTuple):
    relay_for: RelayFor
    loop: asyncio.AbstractEventLoop
    key: str
    exchanges: Exchanges
    keeps_alive: bool


@contextmanager
def open_gateway(
    relay_for: RelayFor,
    listener: socket.socket | None = None,
    exchanges: Exchanges | None = None,
    keeps_alive: bool = False,
) -> Iterator[Gateway]:
    """Serve a gateway on a new port, or on a workspace's listener. Use it in the episodes' loop.

    To keep a waiting client alive is to begin the answer, after which no error can have a status of its own.
    """
    most_connections = _MOST_FROM_A_WORKSPACE if listener else math.inf
    listener = listener or socket.create_server(("127.0.0.1", 0), backlog=4096)
    loop, connections = asyncio.get_running_loop(), set[socket.socket]()
    gateway = Gateway(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", f"envyard-{token_hex(16)}")
    serving = _Serving(relay_for, loop, gateway.api_key, exchanges or Exchanges(), keeps_alive)

    def serve(connection: socket.socket) -> None:
        with connection, suppress(OSError, CancelledError, RuntimeError):  # either end has gone
            _Handler(connection, serving)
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


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Merge the system messages, as many chat templates need. One after a reply becomes the user's."""
    first = next((at for at, each in enumerate(messages) if each["role"] == "assistant"), len(messages))
    places = [at for at, each in enumerate(messages) if each["role"] in ("system", "developer")]
    opening = [messages[at] for at in places if at < first]
    rest = [
        each | {"role": "user"} if at in places else each
        for at, each in enumerate(messages)
        if at >= first or at not in places
    ]
    if len(opening) > 1:
        opening = [{"content": content_of([part for each in opening for part in parts_of(each)])}]
    return [each | {"role": "system"} for each in opening] + rest


def _event(event: Json) -> bytes:
    if "type" in event:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), dumps(event))
    return b"data: %b\n\ndata: [DONE]\n\n" % dumps(event)


class _Handler(BaseHTTPRequestHandler):
    """Answers one request."""

    disable_nagle_algorithm = True
    _has_begun = False

    def __init__(self, connection: socket.socket, serving: _Serving) -> None:
        self._serving, self._exchanges = serving, serving.exchanges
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
        if len(data) < int(length):  # the client has gone
            return None
        if not self._has_the_key():
            return self._refuse(401, "That is not this episode's key.")
        if self._last_word() == "count_tokens":  # no more than a guess
            return self._send(200, dumps({"input_tokens": len(data) // 4}))
        api = next((each for each in APIS.values() if each.path.split("/")[-1] == self._last_word()), None)
        if api is None:
            return self._refuse(404, "Only Chat Completions, Responses and Messages are served.")
        try:
            body, asked = self._read(api, data)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            return self._refuse(400, f"The request cannot be read: {error!r:.300}")
        return self._answer(api, body, asked)

    def _has_the_key(self) -> bool:
        keys = (
            self.headers.get("x-api-key", ""),
            self.headers.get("Authorization", "").removeprefix("Bearer "),
        )
        return any(compare_digest(key.encode(), self._serving.key.encode()) for key in keys)

    def _last_word(self) -> str:
        return self.path.partition("?")[0].rstrip("/").rpartition("/")[2]

    def _read(self, api: Api, data: bytes) -> tuple[Json, Asked]:
        body = loads(data)
        if why := oversized(body):
            raise ValueError(why)
        asked = api.read_request(body := json_safe(body), self._exchanges.items)
        messages, tools, constraints = asked.messages, asked.tools, dict(asked.constraints)
        if asked.previous:
            messages, tools = _continued(self._exchanges.conversations[asked.previous], messages, tools)
        if not tools and constraints.get("tool_choice") == "none":
            del constraints["tool_choice"]
        check_request(messages := _with_one_system_message(messages), tools, constraints)
        if any(part["type"] in ("image_url", "file") for each in messages for part in parts_of(each)):
            constraints["optional_media"] = True
        return body, asked._replace(messages=messages, tools=tools, constraints=constraints)

    def _answer(self, api: Api, body: Json, asked: Asked) -> None:
        model, is_streamed = str(body.get("model")), bool(body.get("stream"))
        if not (relay := self._serving.relay_for(model)):
            return self._send(400, _error(_FULL))
        self._exchanges.left_out.update(asked.left_out)
        question = asked.messages, asked.tools, asked.constraints, relay.is_side_call(model, asked)

        def ask() -> "Future[Reply | None]":
            return asyncio.run_coroutine_threadsafe(relay.ask(*question), self._serving.loop)

        is_a_retry = self.headers.get("x-stainless-retry-count", "0") != "0"
        exchange = self._exchanges.begin(
            digest(model, question), self.connection, is_a_retry, question[-1], ask
        )
        reply = self._wait_for(exchange, api, is_streamed)
        whole = api.write_reply(reply, body) if reply else {}
        if reply and api is not APIS["chat"]:
            self._exchanges.conversations[whole["id"]] = [*asked.messages, reply.message], asked.tools
            self._exchanges.items |= {item["id"]: item for item in whole.get("output", ())}
        exchange.is_delivered |= not has_hung_up(self.connection)
        # At such an error an agent shortens its history, or stops.
        if reply is None and not (self._has_begun and is_streamed):
            return self._send(400, _error(_FULL))
        if not is_streamed:
            return self._send(200, dumps(whole))
        events = api.events(whole) if reply else [api.failure(_FULL)]
        return self._send(200, b"".join(map(_event, events)), _STREAM)

    def _wait_for(self, exchange: Exchange, api: Api, is_streamed: bool) -> Reply | None:
        """Meanwhile a stream gets comments, and any other client the spaces with which JSON may begin."""
        silence = _BEAT
        with suppress(ValueError):
            stated = self.headers.get("x-stainless-read-timeout") or self.headers.get(
                "x-stainless-timeout", ""
            )
            silence = min(_LONGEST_SILENCE, float(stated) / 3)
        while self._serving.keeps_alive and wait([exchange.reply], max(0.05, silence)).not_done:
            if not self._has_begun:
                self._begin(200, _STREAM if is_streamed else _JSON)
            self.wfile.write(api.keep_alive if is_streamed else b" ")
            silence = min(silence, _BEAT)
        return exchange.reply.result()

    def _refuse(self, status: int, message: str) -> None:
        what = f"{self.command} {self.path.partition('?')[0]:.100}: {status} {message}"
        self._exchanges.note_refusal(what, self.command == "POST" and self._has_the_key())
        self._send(status, _error({"message": message, "type": "invalid_request_error", "code": None}))

    def _send(self, status: int, content: bytes, kind: str = _JSON) -> None:
        if not self._has_begun:
            self._begin(status, kind, len(content))
        self.wfile.write(content)

    def _begin(self, status: int, kind: str, length: int | None = None) -> None:
        self._has_begun = True
        self.send_response(status)
        self.send_header("Content-Type", kind)
        if length is not None:
            self.send_header("Content-Length", str(length))
        self.end_headers()


def _error(error: Json) -> bytes:
    # The keys are in OpenAI's order, since some clients read only the first bytes.
    return dumps({"error": error, "type": "error"})
