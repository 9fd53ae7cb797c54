"""Starting worker processes, connecting to them and ending them. Each is a fork, or a fresh interpreter."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, cast

from envyard.core.errors import UsageError
from envyard.core.text import log
from envyard.core.types import EnvError, Failure
from envyard.workers.host import pack, unpack
from envyard.workers.wire import (
    SLOT_BYTES,
    TOKEN_BYTES,
    Frames,
    Launch,
    ModuleSpec,
    Outcome,
    ParentAddress,
    Ready,
    frame,
    open_slot,
)

OnReply = Callable[[int, int, bytes, float], None]


class Link(asyncio.Protocol):
    """Sends each tick's calls in one write. `ready` gives None if the process died first."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Ready | EnvError | None] = self._loop.create_future()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.on_reply: OnReply = lambda *_: None
        self.last_number = 0
        self._frames = Frames()
        self._outbox: list[bytes] = []

    def send(self, op: str, payload: bytes, movable: bool = False) -> int:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self.last_number += 1
        self._outbox.append(frame(self.last_number, op, payload, movable))
        return self.last_number

    def _flush(self) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"".join(self._outbox))
        self._outbox.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for number, outcome, payload, busy in self._frames.feed(data):
            if number:
                self.on_reply(number, outcome, payload, busy)
            elif self.ready.done():
                continue
            elif outcome == Outcome.DONE:
                self.ready.set_result(unpack(payload, Ready))
            else:
                self.ready.set_result(EnvError(unpack(payload, Failure)))

    def connection_lost(self, exc: Exception | None) -> None:
        for future in (self.ready, self.closed):
            if not future.done():
                future.set_result(None)


_BOOT = "from envyard.workers.boot import main; main()"


def can_fork() -> bool:
    """macOS's system libraries are not safe to use after a fork, and Windows has none."""
    return sys.platform == "linux" and os.environ.get("ENVYARD_START_METHOD") != "spawn"


def describe_exit(code: int) -> str:
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code if code < 0 else code - 128).name}"
    return f"exited with code {code}"


@dataclass
class Process:
    link: Link
    slot: "memoryview[int]"
    pid: int
    reap: Callable[[], Awaitable[int]]  # ends it and all that it started, and gives its exit code


class Launcher:
    """The folder `scratch` is removed at the end, even if this process is killed."""

    def __init__(
        self,
        spec: ModuleSpec,
        python: str,
        timeout: float,
        output: Callable[[bytes], None],
        scratch: str = "",
    ) -> None:
        self.forks = can_fork()
        self._spec, self._python, self._timeout = spec, python, timeout
        self._warned: set[str] = set()
        self._last_words = b""
        self._output = output
        self._scratch = scratch or tempfile.mkdtemp(prefix="envyard-")
        self._supervisors: dict[subprocess.Popen[bytes], threading.Thread] = {}
        self._links: set[Link] = set()
        self._template: Process | None = None
        self._answers: dict[tuple[Link, int], asyncio.Future[int]] = {}
        self._loading = asyncio.Lock()

    async def start(self) -> Process:
        """A new worker that is ready for calls. Raises `UsageError` if the module does not load."""
        async with self._loading:
            if self.forks and (self._template is None or self._template.link.closed.done()):
                process, self.forks = await self._launch()
                if not self.forks:
                    return process
                self._adopt_template(process)
        return await self._fork() if self.forks else (await self._launch())[0]

    async def close(self) -> None:
        for link in self._links:
            link.transport.close()
        await asyncio.gather(*map(self._dismiss, list(self._supervisors)))
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def _launch(self) -> tuple[Process, bool]:
        listener, parent = self._listen()
        chosen = os.environ.get("PYTHONHASHSEED", "")
        env = os.environ | {
            "PYTHONHASHSEED": str((int(chosen) if chosen.isdigit() else 0) ^ self._spec.salt),
            "PYTHONIOENCODING": "utf-8:backslashreplace",
            "PYTHONUNBUFFERED": "1",
        }
        with listener:
            supervisor = subprocess.Popen(
                [self._python, "-P", "-c", _BOOT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=self._spec.cwd,
                env=env,
                start_new_session=True,  # Ctrl-C is for the run, which then ends its workers in order
            )
            self._supervisors[supervisor] = threading.Thread(
                target=self._read, args=[supervisor.stdout], daemon=True
            )
            self._supervisors[supervisor].start()
            launch = Launch(self._spec, parent, self.forks, self._timeout, self._scratch)
            assert supervisor.stdin is not None
            with suppress(OSError):
                supervisor.stdin.write(pack(launch).hex().encode() + b"\n")
                supervisor.stdin.flush()
            return await self._greet(listener, parent, lambda: self._dismiss(supervisor), supervisor.poll)

    async def _fork(self) -> Process:
        template = self._template
        assert template is not None
        listener, parent = self._listen()
        with listener:
            pid = await self._ask(template.link, "fork", parent)
            process, _ = await self._greet(
                listener,
                parent,
                lambda: self._ask(template.link, "reap", pid),
                lambda: pid if pid < 0 else None,
            )
        return process

    def _listen(self) -> tuple[socket.socket, ParentAddress]:
        token = os.urandom(TOKEN_BYTES // 2).hex()
        descriptor, slot = tempfile.mkstemp(dir=self._scratch)
        with open(descriptor, "wb") as file:
            file.write(bytes(SLOT_BYTES))
        if self.forks and len(os.fsencode(slot)) < 100:  # the most that a Unix socket's path can hold
            listener = socket.create_server(slot + ".s", family=socket.AF_UNIX)
        else:
            listener = socket.create_server(("127.0.0.1", 0))
        listener.setblocking(False)
        return listener, ParentAddress(listener.getsockname(), token, slot)

    async def _greet(
        self,
        listener: socket.socket,
        parent: ParentAddress,
        reap: Callable[[], Awaitable[int]],
        poll: Callable[[], Any],
    ) -> tuple[Process, bool]:
        accepting = asyncio.create_task(self._accept(listener, parent))
        try:
            while not accepting.done() and poll() is None:
                await asyncio.wait([accepting], timeout=0.2)
        finally:
            accepting.cancel()
        ready = await accepting.result().ready if accepting.done() else None
        if isinstance(ready, Ready):
            for warning in ready.warnings:
                if warning not in self._warned and not self._spec.salt:  # a salted load repeats another
                    self._warned.add(warning)
                    log.warning("%s", warning)
            process = Process(accepting.result(), open_slot(parent.slot), ready.pid, reap)
            for path in (parent.slot, parent.slot + ".s"):
                with suppress(OSError):
                    os.unlink(path)
            return process, ready.forks
        code = await reap()
        if isinstance(ready, EnvError):
            raise UsageError(ready.failure.message)
        said = self._last_words.decode(errors="replace").strip()[:300]
        raise UsageError(
            f"{self._spec.module.name} failed to load: its process {describe_exit(code)}. {said}"
        )

    async def _accept(self, listener: socket.socket, parent: ParentAddress) -> Link:
        loop = asyncio.get_running_loop()
        while True:
            sock, _ = await loop.sock_accept(listener)
            with suppress(OSError):
                if await asyncio.wait_for(loop.sock_recv(sock, TOKEN_BYTES), 5) == parent.token.encode():
                    break
            sock.close()
        _, link = await loop.connect_accepted_socket(Link, sock)
        self._links.add(link)
        link.closed.add_done_callback(lambda _: self._links.discard(link))
        return link

    def _adopt_template(self, template: Process) -> None:
        def on_reply(number: int, _: int, payload: bytes, __: float) -> None:
            self._answers.pop((template.link, number)).set_result(unpack(payload, int))

        template.link.on_reply = on_reply
        self._template = template

    async def _ask(self, template: Link, op: str, value: Any) -> int:
        """The template's answer; -9 if it has been killed."""
        answer = self._answers[template, template.send(op, pack(value))] = asyncio.Future()
        waits: list[asyncio.Future[Any]] = [answer, template.closed]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else -9

    async def _dismiss(self, supervisor: subprocess.Popen[bytes]) -> int:
        assert supervisor.stdin is not None
        with suppress(OSError, ValueError), supervisor.stdin:
            supervisor.stdin.write(b".")
        while supervisor.poll() is None:
            await asyncio.sleep(0.002)
        if reader := self._supervisors.pop(supervisor, None):
            reader.join(1)
        return supervisor.returncode

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(1 << 20):
                self._last_words = line
                self._output(line)
