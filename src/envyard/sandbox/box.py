"""What a workspace runs on. Its first process is a bash that runs envyard's own lines, and no model's."""

import asyncio
import os
import socket
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from envyard.core.errors import InfraError, UsageError, one_line
from envyard.sandbox.processes import FairClock
from envyard.sandbox.streams import Stream, exchange

USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "NET_BIND_SERVICE")
_PATIENCE = 120.0  # seconds

# As process 1 it takes no signal from inside, and all ends with it when its input does.
_FIRST = """exec 2>&1; set -m
while IFS= read -r line; do
    [[ $line == *TOKEN* ]] && { eval "${line#*TOKEN}"; printf '\\0TOKEN %s\\n' $?; }
done"""


@dataclass(frozen=True)
class Settings:
    image: str | None
    network: bool
    memory_mb: int
    disk_mb: int
    processes: int
    visible: list[str] = field(default_factory=list)  # paths of the host, to be read


class Pipes(NamedTuple):
    """Our ends of a shell's input, output and errors."""

    stdin: int
    stdout: int
    stderr: int


def quote(text: str) -> str:
    """As one word of bash, on one line."""
    if "\0" in text:
        raise ValueError(f"{text!r:.100} holds a NUL character, which no command or name can.")
    escaped = text.encode(errors="backslashreplace").decode("latin-1").encode("unicode_escape").decode()
    return "$'" + escaped.replace("'", "\\'") + "'"


class Box(ABC):
    """`limits` names those that hold. `variables` and `workdir` are the image's."""

    process: "subprocess.Popen[bytes]"
    limits: set[str]
    variables: dict[str, str]
    workdir = "/app"

    def __init__(self, settings: Settings) -> None:
        self.settings, self.token = settings, f"z{os.urandom(12).hex()}"  # a digit would join printf's \0
        self.mark = b"\0" + self.token.encode()
        self._turn = asyncio.Lock()
        self._pipes: list[IO[bytes]] = []

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def start_shell(self, script: str) -> Pipes:
        """Run the script, which ends by becoming the shell, in place of any earlier one."""

    @abstractmethod
    def close(self) -> None: ...

    async def listen(self) -> socket.socket:
        """A listener on the workspace's own loopback."""
        raise UsageError("An agent in a workspace needs bubblewrap, and this one runs in a container.")

    def check_memory(self) -> None:
        """Called now and then while a command runs."""
        return

    def _launch(
        self, command: list[str], passed: tuple[int, ...] = (), env: dict[str, str] | None = None
    ) -> None:
        pipe, first = (
            subprocess.PIPE,
            ["bash", "--norc", "--noprofile", "-c", _FIRST.replace("TOKEN", self.token)],
        )
        self.process = process = subprocess.Popen(
            [*command, *first],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.STDOUT,
            pass_fds=passed,
            env=env,
            cwd="/",
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        self._pipes += [process.stdin, process.stdout]
        self._input, self._answers = process.stdin.fileno(), Stream(process.stdout.fileno(), self.mark)
        os.set_blocking(self._input, False)

    def _close_pipes(self) -> None:
        while self._pipes:
            self._pipes.pop().close()

    async def do(self, line: str, data: bytes = b"") -> tuple[int, bytes]:
        """Have the first process run a line that reads all of `data`. Gives its status and output."""
        doing = asyncio.ensure_future(self._do(f"{self.token}{line}\n".encode() + data))
        doing.add_done_callback(lambda _: doing.cancelled() or doing.exception())
        return await asyncio.shield(doing)  # half an exchange would spoil the next

    async def _do(self, request: bytes) -> tuple[int, bytes]:
        async with self._turn:
            answers, unsent, clock = self._answers, memoryview(request), FairClock(self.process.pid)
            answers.expect(2**20 * (self.settings.disk_mb + 1))
            began = os.times().elapsed
            while answers.fields is None:
                is_silent = os.times().elapsed - began > 1 and max(clock.read(), clock.denied) > _PATIENCE
                if answers.is_closed or is_silent or not self._pipes:
                    said = one_line(answers.take().decode(errors="replace"), 300) or "it gave no reason"
                    raise InfraError(
                        f"The workspace has {'stopped answering' if is_silent else 'ended'}: {said}"
                    )
                try:
                    unsent = await exchange([answers], self._input, unsent, 0.25)
                except BrokenPipeError:  # its last words are still to be read
                    unsent = memoryview(b"")
            return int(answers.fields[0]), answers.take()
