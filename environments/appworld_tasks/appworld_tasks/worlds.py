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

_WORLDS = 4  # tried for one call, at the most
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
                os.kill(self._process.pid, signal.SIGCONT)  # in case someone has stopped it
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
        self._history: list[tuple[str, Any]] = []  # each piece of code, with its result

    async def execute(self, code: str) -> str:
        """What the code printed. Code that ends the shell or the world each time it is run has failed."""
        result = None if self.killed else await self._insist("execute", code=code)
        if result is None:
            self.killed = True
            return KILLED
        self._history.append((code, result))
        self.completed, self.api_calls = result["completed"], result["api_calls"]
        return str(result["output"])

    async def grade(self) -> dict[str, float] | None:
        """None if the grader failed, and then `fault` says how."""
        verdict: dict[str, float] | None = await self._insist("grade")
        return verdict

    def close(self) -> None:
        if self._busy and self._pid:  # an idle world ends by itself
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
        self._busy = False
        if self._socket:
            self._socket.close()
        shutil.rmtree(self._output, ignore_errors=True)

    async def _insist(self, op: str, **arguments: Any) -> Any:
        """A call's result, or None if it fails again in a new world: the first may have been killed."""
        failures = 0
        for _ in range(_WORLDS):
            if self._socket or await self._open():
                if (result := await self._call(op, **arguments)) is not None:
                    return result
                if (failures := failures + 1) == 2:
                    return None
            self.close()
            self._socket = None
        raise ey.InfraError(f"The world of {self._task_id} did not start: {self.fault}")

    async def _open(self) -> bool:
        """Start a world, and run in it the code that the episode has run so far."""
        self._socket, self._output = self._worlds.fork(), output_name()
        settings = self._worlds.settings
        self._pid = await self._call("open", task_id=self._task_id, output=self._output, **settings)
        for code, before in self._history if self._pid else ():
            if (result := await self._call("execute", code=code)) is None:
                return False
            if (result["completed"], result["api_calls"]) != (before["completed"], before["api_calls"]):
                raise ey.InfraError("The world was lost, and the episode's code went otherwise in a new one.")
        return bool(self._pid)

    async def _call(self, op: str, **arguments: Any) -> Any:
        assert self._socket is not None
        loop, line = asyncio.get_running_loop(), b""
        self._busy = True
        with suppress(ConnectionError):
            await loop.sock_sendall(self._socket, json.dumps([op, arguments]).encode() + b"\n")
            while not line.endswith(b"\n") and (data := await loop.sock_recv(self._socket, 1 << 18)):
                line += data
        self._busy = False
        result, self.fault = json.loads(line) if line.endswith(b"\n") else (None, "Its process ended.")
        return result
