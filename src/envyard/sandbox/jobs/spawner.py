"""The sandbox's first process. It forks the jobs that it is asked for, and never sees what they are given.

Each job has process ids, IPC and a /tmp of its own, no capabilities, and no way to start a process.
"""

import collections  # noqa: F401  These are imported once, for all jobs.
import ctypes
import gc
import heapq  # noqa: F401
import marshal
import math
import os
import resource
import select
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from envyard.sandbox.jobs import solution, tests

_NEW_PIDS, _NEW_MOUNTS, _NEW_IPC = 0x20000000, 0x20000, 0x8000000
_NO_SETUID_OR_DEVICES = ctypes.c_ulong(6)
_SECCOMP, _FILTER = 22, 2
_CAPABILITIES_3 = 0x20080522
FILES = 5  # that a job is given: input, output, errors, its description, and its link to the other job
MOST_BYTES = 2**26  # of /tmp, and of a job's output
_TMP_OPTIONS = b"size=%d,nr_inodes=4096" % MOST_BYTES

_KINDS: dict[str, Callable[..., int]] = {
    "tests": tests.run,
    "functions": solution.serve,
    "program": solution.run,
}

_libc = ctypes.CDLL(None, use_errno=True)
_mount, _unshare, _setns, _prctl, _capset = (
    getattr(_libc, n) for n in "mount unshare setns prctl capset".split()
)


class _Program(ctypes.Structure):
    _fields_ = [("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p)]


def _must(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Spawner:
    def __init__(self, seccomp: bytes) -> None:
        self._filter = ctypes.byref(_Program(len(seccomp) // 8, seccomp))
        self._no_capabilities = (ctypes.c_uint32 * 2)(_CAPABILITIES_3, 0), (ctypes.c_uint32 * 6)()
        self._control, self._own_pids = socket.socket(fileno=0), os.pidfd_open(os.getpid())

    def serve(self) -> None:
        """Answers each request, a CPU limit for each job and a memory limit, with how each job ended."""
        for name, most in {"FSIZE": MOST_BYTES, "CORE": 0, "NOFILE": 256}.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))
        gc.freeze()
        self._control.send(b"ready")
        while True:
            request, files, *_ = socket.recv_fds(self._control, 1024, 2 * FILES)
            if not request:
                return
            limits, memory = marshal.loads(request)
            failed, failing = os.pipe()
            pids = [
                self._fork(files[at * FILES :][:FILES], failing, cpu, memory) for at, cpu in enumerate(limits)
            ]
            for file in (*files, failing):
                os.close(file)
            trouble = os.read(failed, 1000)
            os.close(failed)
            self._control.send(marshal.dumps((trouble, self._wait(pids))))

    def _wait(self, pids: list[int]) -> list[tuple[int, float]]:
        """The first job is the one that counts. Any other is ended with it."""
        first = os.pidfd_open(pids[0])
        if first not in select.select([first, self._control.fileno()], [], [])[0]:
            sys.exit()  # envyard has gone
        os.close(first)
        for pid in pids[1:]:
            os.kill(pid, 9)
        ends = (os.wait4(pid, 0) for pid in pids)
        return [
            (os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime) for _, status, used in ends
        ]

    def _fork(self, files: list[int], failing: int, seconds: float, memory: int) -> int:
        _must(_unshare(_NEW_PIDS))
        if pid := os.fork():
            _must(_setns(self._own_pids, _NEW_PIDS))
            return pid
        try:
            self._confine(seconds, memory)
        except BaseException as error:
            os.write(failing, repr(error).encode())
            os._exit(1)
        for number, file in enumerate(files):
            os.dup2(file, number)
        os.closerange(FILES, 1024)
        return _run()

    def _confine(self, seconds: float, memory: int) -> None:
        _must(_unshare(_NEW_MOUNTS | _NEW_IPC))
        _must(_mount(b"tmpfs", b"/tmp", b"tmpfs", _NO_SETUID_OR_DEVICES, _TMP_OPTIONS))
        os.chdir("/tmp")
        resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(seconds),) * 2)
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        _must(_capset(*self._no_capabilities))
        _must(_prctl(_SECCOMP, _FILTER, self._filter, 0, 0))


def _run() -> NoReturn:
    code = 1
    try:
        kind, arguments = marshal.loads(os.pread(3, os.fstat(3).st_size, 0))
        code = _KINDS[kind](*arguments)
    finally:
        os._exit(code)


def main(seccomp: str) -> None:
    while os.dup(2) < FILES:  # so that no file that is received has the number that another is to get
        pass
    compile("", "", "exec")  # the first takes as long as a whole job
    sys.argv = ["solution.py"]
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(100_000)
    Spawner(bytes.fromhex(seccomp)).serve()
