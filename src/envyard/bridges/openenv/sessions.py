"""The open WebSockets: how many there may be, and when each must go."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from aiohttp import WSCloseCode, WSMsgType, web

from envyard.bridges.openenv.catalogue import Catalogue
from envyard.bridges.openenv.protocol import Close, Refusal, Reset, read
from envyard.bridges.openenv.seat import Seat
from envyard.workers.mixed import AnyHandle

_PARTING_SECONDS = 2.0
_DRAINING = Refusal("SESSION_ERROR", "The server is shutting down.")


@dataclass(frozen=True)
class Bounds:
    max_sessions: int
    max_message_bytes: int
    idle_timeout: float
    drain_timeout: float
    heartbeat: float


@dataclass(eq=False, slots=True)
class _Session:
    socket: web.WebSocketResponse
    seat: Seat
    inbox: asyncio.Queue[str | bytes | None] = field(default_factory=lambda: asyncio.Queue(2))
    waiting_since: float | None = field(default_factory=monotonic)  # None while the environment works
    farewell: Refusal | None = None


class Sessions:
    def __init__(self, handle: AnyHandle, catalogue: Catalogue, bounds: Bounds) -> None:
        self.draining = False
        self._handle, self._catalogue, self._bounds = handle, catalogue, bounds
        self._open: dict[_Session, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return len(self._open)

    async def accept(self, request: web.Request) -> web.StreamResponse:
        bounds = self._bounds
        socket = web.WebSocketResponse(
            max_msg_size=bounds.max_message_bytes, heartbeat=bounds.heartbeat, compress=False
        )
        await socket.prepare(request)
        if self.draining or len(self) >= bounds.max_sessions:
            full = f"The server has its {bounds.max_sessions} sessions. Try later, or raise --max-sessions."
            farewell: Refusal | None = _DRAINING if self.draining else Refusal("CAPACITY_REACHED", full)
            with suppress(TimeoutError):  # a client looks for the reason only once it has spoken
                await socket.receive(_PARTING_SECONDS)
        else:
            farewell = await self._hold(_Session(socket, Seat(self._handle, self._catalogue)))
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(_PARTING_SECONDS):
                if farewell:
                    await socket.send_frame(farewell.encode(), WSMsgType.TEXT)
                await socket.close(code=WSCloseCode.GOING_AWAY if farewell else WSCloseCode.OK)
        if request.transport and request.transport.get_write_buffer_size():
            request.transport.abort()  # it has stopped reading
        return socket

    async def _hold(self, session: _Session) -> Refusal | None:
        # Reading goes on during a long step, or the client's pings would go unanswered.
        reader = asyncio.create_task(self._read(session))
        talk = self._open[session] = asyncio.create_task(self._talk(session))
        try:
            await asyncio.wait([talk])
        finally:
            del self._open[session]
            talk.cancel()
            session.seat.leave()
            reader.cancel()
            await asyncio.wait([reader])
        if not talk.cancelled():
            talk.result()
        return session.farewell

    async def _read(self, session: _Session) -> None:
        async for frame in session.socket:
            if frame.type is WSMsgType.ERROR:
                break
            await session.inbox.put(frame.data)
        await session.inbox.put(None)

    async def _talk(self, session: _Session) -> None:
        while (text := await session.inbox.get()) is not None:
            session.waiting_since = None
            try:
                message = read(text)
                if isinstance(message, Close):
                    return
                if self.draining and isinstance(message, Reset):
                    raise _DRAINING
                answer = await session.seat.answer(message)
            except Refusal as refusal:
                answer = refusal.encode()
            session.waiting_since = monotonic()
            try:
                await session.socket.send_frame(answer, WSMsgType.TEXT)
            except ConnectionError:
                return

    def _dismiss(self, session: _Session, reason: Refusal) -> None:
        session.farewell = reason
        self._open[session].cancel()

    def reap(self) -> None:
        seconds, now = self._bounds.idle_timeout, monotonic()
        for session in self._open:
            if session.waiting_since is not None and now - session.waiting_since > seconds:
                self._dismiss(session, Refusal("SESSION_ERROR", f"The session was idle for {seconds:g} s."))

    async def drain(self, seconds: float) -> None:
        """Take no new episodes, and give those under way this long to end."""
        self.draining, deadline = True, monotonic() + seconds
        while self._open:
            for session in self._open:
                at_rest = session.waiting_since is not None and not session.seat.playing
                if at_rest or monotonic() >= deadline:
                    self._dismiss(session, _DRAINING)
            await asyncio.sleep(0.02)
