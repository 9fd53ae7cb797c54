"""A warm sandbox that runs the code grader's jobs, each in a fork of its first process."""

import atexit
import marshal
import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from envyard.core.errors import InfraError
from envyard.core.system import off_the_clock
from envyard.sandbox.bubblewrap import (
    PYTHON,
    PYTHONS_VARIABLES,
    cannot_confine,
    end,
    one_process_filter,
    only_python,
)
from envyard.sandbox.processes import FairClock

PACKAGES = ("numpy", "scipy", "sympy", "mpmath", "sortedcontainers")  # that the code may import, if installed

_BOOT = """import sys; sys.path += ["/jobs", "/packages"]
from envyard.sandbox.jobs.spawner import main; main(sys.argv[1])"""
_VARIABLES = PYTHONS_VARIABLES | {"HOME": "/tmp", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_STARVED = 120.0  # seconds


class Job(NamedTuple):
    """`kind` and `arguments` are for `jobs.spawner`. Two jobs that run together are linked."""

    kind: str
    arguments: tuple[Any, ...]
    seconds: float  # of CPU
    stdin: bytes = b""
    is_heard: bool = True  # or its output is dropped


class Ended(NamedTuple):
    code: int
    seconds: float
    stdout: bytes
    stderr: bytes  # its end


class JobsSandbox:
    def __init__(self) -> None:
        binds = ["--ro-bind", str(Path(__file__).with_name("jobs")), "/jobs/envyard/sandbox/jobs"]
        for spec in filter(None, map(find_spec, PACKAGES)):
            for suffix in ("", ".libs"):
                binds += [
                    "--ro-bind-try",
                    f"{Path(spec.origin or '').parent}{suffix}",
                    f"/packages/{spec.name}{suffix}",
                ]
        confine = only_python(
            (), "--uid", "0", "--gid", "0", "--cap-add", "CAP_SYS_ADMIN", "--dir", "/tmp", *binds
        )
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [*confine, "--", PYTHON, "-BPSs", "-c", _BOOT, one_process_filter().hex()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=_VARIABLES,
                cwd="/",
                start_new_session=True,
            )
        if self._control.recv(100) != b"ready":
            raise cannot_confine(self.close())

    def run(self, jobs: Sequence[Job], memory_mb: int, patience: float) -> list[Ended] | None:
        """None if they took over `patience` seconds, not counting any in which the machine held them up."""
        with ExitStack() as stack:

            def file(content: bytes = b"") -> int:
                made = stack.enter_context(open(os.memfd_create("job"), "w+b", buffering=0))
                os.pwrite(made.fileno(), content, 0)
                return made.fileno()

            nowhere = stack.enter_context(open(os.devnull, "w+b", buffering=0)).fileno()
            outputs = [(file(), file()) if job.is_heard else (nowhere, nowhere) for job in jobs]
            with ExitStack() as sent:  # for each to see when the other has closed its end
                links = [sent.enter_context(each).fileno() for each in socket.socketpair()]
                files = [
                    fd
                    for job, output, link in zip(jobs, outputs, links, strict=False)
                    for fd in (file(job.stdin), *output, file(marshal.dumps(job[:2])), link)
                ]
                request = marshal.dumps(([job.seconds for job in jobs], memory_mb * 2**20))
                socket.send_fds(self._control, [request], files)
            if (ends := self._wait(patience)) is None:
                return None
            return [
                Ended(*how, _read(out), _read(err)[-2000:])
                for how, (out, err) in zip(ends, outputs, strict=True)
            ]

    def _wait(self, patience: float) -> list[tuple[int, float]] | None:
        self._control.settimeout(0.1)
        clock = None
        while True:
            try:
                answer = self._control.recv(4096)
                break
            except TimeoutError:
                if clock is None:
                    clock = FairClock(self._process.pid)
                    clock.read()
                elif clock.read() > patience:
                    return None
                elif clock.denied > _STARVED:
                    raise InfraError(
                        f"The sandbox was stopped or got no CPU for {clock.denied:.0f} s."
                    ) from None
        if not answer:
            raise ConnectionResetError
        trouble, ends = marshal.loads(answer)
        if trouble:
            raise InfraError(f"A job could not be confined: {trouble.decode()}")
        return list(ends)

    def close(self) -> str:
        """Gives what it said on its way out."""
        self._control.close()
        end(self._process)
        return self._process.communicate()[1].decode(errors="replace")

    def disown(self) -> None:
        """In a fork of the process that started it."""
        self._control.close()


_idle: list[JobsSandbox] = []


def _disown_all() -> None:
    while _idle:
        _idle.pop().disown()


atexit.register(lambda: [sandbox.close() for sandbox in _idle])
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def run_jobs(jobs: Sequence[Job], memory_mb: int, patience: float) -> list[Ended] | None:
    """In an idle sandbox, or a new one. If that dies, which no job can bring about, in one more."""
    for _ in range(2):
        try:
            sandbox = _idle.pop()
        except IndexError:
            with off_the_clock():
                sandbox = JobsSandbox()
        ended = None
        try:
            with suppress(ConnectionError):
                return (ended := sandbox.run(jobs, memory_mb, patience))
        finally:
            if ended:
                _idle.append(sandbox)
            else:
                said = sandbox.close()
    raise InfraError(f"The code grader's sandbox has died twice. {said[-300:]}")


def _read(fd: int) -> bytes:
    return os.pread(fd, min(os.fstat(fd).st_size, 2**26), 0)
