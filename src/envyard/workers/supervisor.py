"""Sees that no process outlives a run, even if the run itself is killed.

The supervisor is the first process of a launch, and runs none of the environment's code, so nothing can
hang it. Its standard input is a pipe from the run; when that closes, it ends all below it.
"""

import os
import select
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from glob import glob
from typing import NoReturn

from envyard.core.system import kill

GRACE = 2.0  # seconds in which workers may close their episodes
_PR_SET_CHILD_SUBREAPER = 36


def supervise(scratch: str) -> None:
    """Split in two. The child returns; the parent stays behind as its supervisor."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if not hasattr(os, "fork"):
        threading.Thread(target=lambda: (os.read(lifeline, 1), os._exit(1)), daemon=True).start()
        return
    # Output passes through the keeper, so that a print still succeeds once the run has gone.
    output, inlet = os.pipe()
    child = os.fork()
    if child:
        os.close(inlet)
        _watch(child, lifeline, output, scratch)
    os.setpgid(0, 0)
    for stream in (1, 2):
        os.dup2(inlet, stream)
    for descriptor in (lifeline, output, inlet):
        os.close(descriptor)


def _watch(child: int, lifeline: int, output: int, scratch: str) -> NoReturn:
    if sys.platform == "linux":  # orphans come to us, not to init, whatever session they have started
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    while lifeline not in select.select([lifeline, output], [], [])[0] and _relay(output, 0):
        pass
    dismissed = os.read(lifeline, 1)  # the run sends a byte first, unless it has died
    kill(child, signal.SIGTERM)
    status, deadline = None, time.monotonic() + GRACE
    while status is None and time.monotonic() < deadline:
        _relay(output, 0.002)
        ended, code = os.waitpid(child, os.WNOHANG)
        status = code if ended else None
    kill(-child)
    while orphans := _children():
        for pid in orphans:
            kill(pid)
            os.waitpid(pid, 0)
    while select.select([output], [], [], 0)[0] and _relay(output, 0):
        pass
    if not dismissed:
        shutil.rmtree(scratch, ignore_errors=True)
    # A shell's way of passing on a death by signal.
    code = -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status)
    os._exit(code if code >= 0 else 128 - code)


def _relay(output: int, wait: float) -> bool:
    """Pass on what was printed. False once nothing more can be."""
    if not select.select([output], [], [], wait)[0]:
        return True
    data = os.read(output, 1 << 16)
    with suppress(OSError):
        os.write(1, data)
    return bool(data)


def _children() -> list[int]:
    pids = []
    for path in glob("/proc/[0-9]*/stat"):
        with suppress(OSError), open(path, "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                pids.append(int(path.split("/")[2]))
    return pids
