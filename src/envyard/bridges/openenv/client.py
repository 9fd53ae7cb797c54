"""A client's end of OpenEnv's protocol."""

import asyncio
import os
import random
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import aiohttp

from envyard.bridges.openenv.protocol import ProtocolError
from envyard.util.errors import InfraError, UsageError
from envyard.util.plain import dumps, loads


class Server:
    def __init__(self, url: str, token_var: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.username:
            raise UsageError("A server's URL is http(s)://host:port, perhaps with a path, and nothing more.")
        self.url = url.rstrip("/")
        token = os.environ.get(token_var or "", "").strip()
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._token_var = token_var or "a variable, and name that as token_var"

    def ask(self, path: str, body: Any = None) -> Any:
        """GET, or POST with a body. None if the server has no such route."""
        request = Request(self.url + path, body and dumps(body), {"Content-Type": "application/json"})
        for name, value in self.headers.items():
            request.add_unredirected_header(name, value)
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=300 if body else 30) as response:
                return loads(response.read())
        except HTTPError as error:
            with error:
                said = error.read(300).decode(errors="replace")
            if error.code in (404, 405) and body is None:
                return None
            raise self.refusal(error.code, said) from None
        except ValueError:
            return None
        except (OSError, HTTPException) as error:
            raise InfraError(f"{self.url} cannot be reached: {error}.") from None

    def refusal(self, status: int, said: str) -> Exception:
        if status in (401, 403):
            return UsageError(f"{self.url} wants a token, or another one. Put it in {self._token_var}.")
        return InfraError(f"{self.url} answered {status}: {said}")


class Connection:
    """A session with a server. `say` raises the server's `ProtocolError`, or `InfraError` if it is lost."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._http: aiohttp.ClientSession | None = None
        self._socket: Any = None
        self._reader: asyncio.Task[None] | None = None

    async def reset(self, data: dict[str, Any]) -> dict[str, Any]:
        """Waits while the server is full. OpenEnv's own takes one session unless told otherwise."""
        await asyncio.sleep(0)  # `ey.Game` moves to an event loop at the first pause
        pause = 0.02
        while True:
            await self._connect()
            try:
                return await self.say("reset", data)
            except ProtocolError as refusal:
                if refusal.code != "CAPACITY_REACHED":
                    raise InfraError(f"The server refused to reset: {refusal}") from None
            await self.close()
            await asyncio.sleep(pause * (0.5 + random.SystemRandom().random()))
            pause = min(2 * pause, 1.0)

    async def _connect(self) -> None:
        server, self._http = self._server, aiohttp.ClientSession()
        try:
            self._socket = await self._http.ws_connect(
                f"{server.url}/ws", headers=server.headers, max_msg_size=2**27
            )
        except aiohttp.WSServerHandshakeError as error:
            raise server.refusal(error.status, "no WebSocket at /ws") from None
        except aiohttp.ClientError as error:
            raise InfraError(f"{server.url} cannot be reached: {error}.") from None
        self._inbox: asyncio.Queue[str | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        """Runs while the model thinks too, since pings are answered only during a read."""
        try:
            async for frame in self._socket:
                if frame.type is aiohttp.WSMsgType.TEXT:
                    self._inbox.put_nowait(frame.data)
        finally:
            self._inbox.put_nowait(None)

    async def say(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with suppress(ConnectionError):  # the server's reason may be waiting in the inbox
            await self._socket.send_str(dumps({"type": kind, "data": data}).decode())
        text = await self._inbox.get()
        if text is None:
            self._inbox.put_nowait(None)
            raise InfraError(f"{self._server.url} closed the session (code {self._socket.close_code}).")
        answer = loads(text)
        found: dict[str, Any] = answer["data"]
        if answer["type"] == "error":
            details = "".join(f" {e.get('loc')}: {e.get('msg')}." for e in found.get("errors") or ())
            raise ProtocolError(found.get("code", ""), f"{found.get('message')}{details}")
        return found

    async def close(self) -> None:
        http, self._http = self._http, None
        if self._reader:
            with suppress(ConnectionError):
                await self._socket.send_str('{"type": "close"}')
            await asyncio.wait([self._reader], timeout=2)  # the server frees the session, then hangs up
            self._reader.cancel()
            self._reader = None
        if http:
            await http.close()
