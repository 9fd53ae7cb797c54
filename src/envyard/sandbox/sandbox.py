"""A Python program that cannot be trusted, confined by bubblewrap, and a line of text each way."""

import errno
import os
import platform
import shutil
import socket
import struct
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Self

from envyard.core.errors import InfraError, UsageError
from envyard.core.system import kill
from envyard.sandbox.processes import FairClock

MAX_LINE = 2**24  # bytes; a longer line comes in pieces
_LEAST_PATIENCE = 30.0  # seconds, with a program that is kept from running

_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/share/zoneinfo", "/etc/ld.so.cache")

_BOOT = """\
import os, resource, sys
memory, size, code = int(sys.argv.pop()), int(sys.argv.pop()), b""
while len(code) < size:  # unbuffered, so that the input which follows is left for the program
    code += os.read(0, size - len(code)) or sys.exit()
limits = {"CORE": 0, "NOFILE": 64} | ({"AS": memory} if sys.platform == "linux" else {})
for name, most in limits.items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
exec(compile(code, "<sandbox>", "exec"), {"__name__": "__main__"})
"""

# By machine: its audit number, clone, and the other calls that start a process or take memory that
# RLIMIT_AS does not count (fork, vfork, clone3, memfd_create, memfd_secret, shmget, msgget, unshare).
_SYSCALLS = {
    "x86_64": (0xC000003E, 56, (57, 58, 435, 319, 447, 29, 68, 272)),
    "aarch64": (0xC00000B7, 220, (435, 279, 447, 194, 186, 97)),
}


class Sandbox:
    """Runs `code` as one process with no network, no place to write and no variables but `env`.

    It sees the standard library, the system's shared libraries and the paths in `read`. With `unsafe`,
    bubblewrap is not used, and the code has the user's files and network.

    >>> with ey.Sandbox("print(int(input()) ** 2)") as box:
    ...     box.send("12", timeout=5)
    ...     box.receive(timeout=5)
    '144'
    """

    def __init__(
        self,
        code: str,
        *,
        read: Iterable[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        memory_mb: int = 1024,
        unsafe: bool = False,
    ) -> None:
        size = len(code.encode(errors="backslashreplace")) + 1
        command = [os.path.realpath(sys.executable), "-BPSsu", "-c", _BOOT, str(size), str(memory_mb * 2**20)]
        fixed = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "TZ": "UTC", "MALLOC_ARENA_MAX": "1"}
        self._unread, self._confined = bytearray(), not unsafe
        with ExitStack() as stack:
            passed = []
            if not unsafe:
                passed = [stack.enter_context(_one_process_filter()).fileno()]
                command = [*_bubblewrap(read), "--seccomp", str(passed[0]), "--", *command]
            self._socket, theirs = socket.socketpair()
            stack.enter_context(theirs)
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=theirs.fileno(),
                pass_fds=passed,
                env=fixed | dict(env or {}),
                cwd="/",
                start_new_session=True,
            )
        with suppress(EOFError):  # `receive` tells why
            self.send(code, timeout=60)

    @staticmethod
    def check() -> None:
        """Raise `UsageError` unless a sandbox works on this machine. Call it when the module loads."""
        with Sandbox("print('ready')") as box:
            try:
                said = box.receive(timeout=60)
            except (EOFError, TimeoutError) as error:
                said = str(error)
        if said != "ready":
            raise UsageError(
                f"bubblewrap cannot make a sandbox here ({said:.300}). It needs user namespaces, which "
                "a container's seccomp profile or AppArmor may forbid: allow them for bwrap."
            )

    def send(self, line: str, timeout: float) -> None:
        """Write a line to its input. Raises `TimeoutError`, or `EOFError` if it has ended."""
        unsent = memoryview(line.encode(errors="backslashreplace") + b"\n")
        for _ in self._tries(timeout, "took no input"):
            try:
                if not (unsent := unsent[self._socket.send(unsent) :]):
                    return
            except TimeoutError:
                continue
            except ConnectionError:
                raise EOFError("The sandboxed program has ended.") from None

    def _tries(self, timeout: float, failing: str) -> Iterator[None]:
        """Time in which the machine keeps the program from running does not count."""
        clock, began = FairClock(self._process.pid), os.times().elapsed
        self._socket.settimeout(min(0.1, max(timeout, 0.001)))
        yield
        while os.times().elapsed - began < min(0.1, timeout) or clock.read() < timeout:
            if clock.denied > max(timeout, _LEAST_PATIENCE):
                raise InfraError(f"The sandboxed program was stopped or got no CPU for {clock.denied:.0f} s.")
            yield
        raise TimeoutError(f"The sandboxed program {failing} in {timeout:g} s.")

    def receive(self, timeout: float) -> str:
        """The next line that it prints. Raises `TimeoutError`, or `EOFError` once it has ended."""
        unread, tries = self._unread, self._tries(timeout, "printed no line")
        while (end := unread.find(b"\n", 0, MAX_LINE + 1)) < 0 and len(unread) <= MAX_LINE:
            next(tries)
            try:
                data = self._socket.recv(1 << 18)
            except TimeoutError:
                continue
            except ConnectionError:
                data = b""
            if not data and not unread:
                raise EOFError("The sandboxed program has ended.")
            unread += data or b"\n"
        line = unread[: end if end >= 0 else MAX_LINE]
        del unread[: len(line) + (end >= 0)]
        return line.decode(errors="replace")

    def close(self) -> None:
        """Kill it."""
        pid = self._process.pid
        if self._process.returncode is None:
            # bubblewrap's child first, for bubblewrap to reap: as an orphan it could stay a zombie.
            with (
                suppress(OSError, subprocess.TimeoutExpired),
                open(f"/proc/{pid}/task/{pid}/children") as file,
            ):
                for child in file.read().split() if self._confined else ():
                    kill(int(child))
                    self._process.wait(1)
        if self._process.returncode is None:
            kill(-pid)
            self._process.wait()
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _bubblewrap(read: Iterable[str | os.PathLike[str]]) -> list[str]:
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise UsageError(
            "The sandbox for the model's code needs bubblewrap, on Linux. Install it with "
            "`apt install bubblewrap`, `dnf install bubblewrap` or `conda install -c conda-forge bubblewrap`."
        )
    command = [bwrap, "--unshare-all", "--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"]
    command += ["--hostname", "sandbox"]
    base = sysconfig.get_paths(vars={"base": sys.base_prefix, "platbase": sys.base_exec_prefix})
    python = os.path.realpath(sys.executable)
    own = [python, os.path.dirname(base["stdlib"]), os.path.dirname(os.path.realpath(base["stdlib"]))]
    for path in dict.fromkeys([*_LIBRARIES, *own]):
        command += ["--ro-bind-try", path, path]
    # Installed packages may hold a grader or its answers.
    hidden = [path for path in {os.path.realpath(base["purelib"])} if os.path.isdir(path)]
    for path in hidden:
        command += ["--tmpfs", path]
    for path in map(os.path.abspath, read):
        if not os.path.exists(path):
            raise UsageError(f"The sandbox was to read {path}, which does not exist.")
        command += ["--ro-bind", path, path]
    command += ["--dev", "/dev"]
    for path in (*hidden, "/dev", "/"):
        command += ["--remount-ro", path]
    return command


def _one_process_filter() -> socket.socket:
    """A seccomp program to read, which allows threads but no second process. RLIMIT_NPROC spares root."""
    if (machine := platform.machine()) not in _SYSCALLS:
        raise UsageError(f"The sandbox works on {' and '.join(_SYSCALLS)}, but this machine is {machine}.")
    audit, clone, refused = _SYSCALLS[machine]
    load, equals, has_bit, give = 0x20, 0x15, 0x45, 0x06
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x50000 | errno.ENOSYS)
    program = [(load, 0, 0, 4), (equals, 1, 0, audit), refuse]  # another machine's numbering
    program += [(load, 0, 0, 0), (has_bit, 0, 1, 0x40000000), refuse]  # x32's
    for number in refused:
        program += [(equals, 0, 1, number), refuse]
    program += [(equals, 1, 0, clone), allow]
    program += [(load, 0, 0, 16), (has_bit, 1, 0, 0x10000), refuse, allow]  # CLONE_THREAD
    reader, writer = socket.socketpair()
    with writer:
        writer.sendall(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    return reader
