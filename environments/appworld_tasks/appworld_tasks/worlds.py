"""An episode's end of its world process.

The engine holds one world a process, freezes the clock and patches builtins, so it is never imported here.
One warm process has imported it, and forks a world for each socket that it is sent.
"""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import envyard as ey

KILLED = "Execution failed. The shell was killed, and the task has failed."

_BOOT = "import sys; sys.path[:] = {path!r}; from appworld_tasks.warm import main; main()"


@dataclass(frozen=True)
class Limits:
    timeout_seconds: float
    max_interactions: int
    max_api_calls_per_interaction: int
    max_output_chars: int
    memory_mb: int


def output_name() -> str:
    """A new folder's path. The engine would take one with "memory" in it for an in-memory database."""
    temp = tempfile.gettempdir()
    return os.path.join("/tmp" if "memory" in temp else temp, f"appworld-{os.urandom(12).hex()}")


def call_engine(job: str, **arguments: Any) -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
    """Start a function of `warm` in a fresh interpreter, and wait until it is ready or done."""
    if find_spec("appworld") is None:
        raise ModuleNotFoundError("No module named 'appworld'", name="appworld")
    ours, theirs = socket.socketpair()
    path = [os.path.abspath(entry) for entry in (*sys.path, str(Path(__file__).parents[1]))]
    boot = _BOOT.format(path=path)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", boot, job, json.dumps(arguments)],
            stdin=theirs.fileno(),
            env=os.environ | {"TZ": "UTC", "PYTHONHASHSEED": "0"},
        )
    with ours.makefile("rb") as stream:
        said = stream.readline()
    if fault := json.loads(said) if said else "AppWorld's engine ended while it was loading.":
        ours.close()
        process.wait()
        raise ey.UsageError(fault)
    return ours, process


class Worlds:
    """The warm process. Forks of this one share it, and it ends when the last of them has."""

    def __init__(self, root: Path, limits: Limits, unsafe: bool, build_demo: bool) -> None:
        self._socket, self._process = call_engine("serve", root=str(root), demo=build_demo)
        self.settings = {"limits": vars(limits), "unsafe": unsafe}
        self._untouched: dict[str, dict[str, float]] = {}
        weakref.finalize(self, self._socket.close)

    def fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._socket, [b"."], [theirs.fileno()])
            except OSError as error:
                ours.close()
                raise ey.InfraError(f"AppWorld's warm process has ended ({error}).") from None
        ours.setblocking(False)
        return ours

    async def grade_untouched(self, task_id: str) -> dict[str, float]:
        """The verdict on doing nothing, which is the same each time. A grader that fails here is broken."""
        if task_id not in self._untouched:
            with closing(World(self, task_id)) as world:
                if (verdict := await world.grade()) is None:
                    raise ey.InfraError(f"The grader of {task_id} failed: {world.fault}")
            self._untouched[task_id] = verdict
        return self._untouched[task_id]


class World:
    """Its process starts on first use, so an episode costs nothing until the model has written code."""

    def __init__(self, worlds: Worlds, task_id: str) -> None:
        self.completed = self.killed = False
        self.api_calls = 0
        self.fault = ""
        self._worlds, self._task_id = worlds, task_id
        self._socket: socket.socket | None = None
        self._pid, self._busy = 0, False
        self._output = output_name()

    async def execute(self, code: str) -> str:
        """What the code printed. Whatever ends the shell or the world meanwhile is the code's doing."""
        result = None if self.killed else await self._call("execute", code=code)
        if result is None:
            self.killed = True
            return KILLED
        self.completed, self.api_calls = result["completed"], result["api_calls"]
        return str(result["output"])

    async def grade(self) -> dict[str, float] | None:
        """None if the grader failed, and then `fault` says how."""
        verdict: dict[str, float] | None = await self._call("grade")
        return verdict

    def close(self) -> None:
        if self._busy and self._pid:  # an idle world ends by itself
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
        self._busy = False
        if self._socket:
            self._socket.close()
        shutil.rmtree(self._output, ignore_errors=True)

    async def _call(self, op: str, **arguments: Any) -> Any:
        if self._socket is None:
            self._socket = self._worlds.fork()
            settings = self._worlds.settings
            self._pid = await self._call("open", task_id=self._task_id, output=self._output, **settings)
            if not self._pid:
                raise ey.InfraError(f"The world of {self._task_id} did not start: {self.fault}")
        loop, line = asyncio.get_running_loop(), b""
        self._busy = True
        with suppress(ConnectionError):
            await loop.sock_sendall(self._socket, json.dumps([op, arguments]).encode() + b"\n")
            while not line.endswith(b"\n") and (data := await loop.sock_recv(self._socket, 1 << 18)):
                line += data
        self._busy = False
        result, self.fault = json.loads(line) if line.endswith(b"\n") else (None, "Its process ended.")
        return result
