"""The wall time, CPU time and peak memory of a command's whole process tree. Linux only."""

import ctypes
import resource
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

_PR_SET_CHILD_SUBREAPER = 36


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(command: list[str], env: dict[str, str]) -> Cost:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that orphans are counted too
    bystanders = set(psutil.Process().children())
    finished, peak = threading.Event(), 0

    def tree() -> set[psutil.Process]:
        return set(psutil.Process().children(recursive=True)) - bystanders

    def watch() -> None:
        nonlocal peak
        while not finished.wait(0.25):
            with suppress(psutil.Error):
                peak = max(peak, sum(process.memory_full_info().pss for process in tree()))

    watcher = threading.Thread(target=watch)
    with tempfile.TemporaryDirectory() as scratch:
        watcher.start()
        cpu, began = _children_cpu(), time.monotonic()
        done = subprocess.run(
            command, cwd=scratch, env={**env, "HOME": scratch}, capture_output=True, text=True
        )
        wall = time.monotonic() - began
        finished.set()
        watcher.join()
        for straggler in psutil.wait_procs(tree(), timeout=10)[1]:
            straggler.kill()
            straggler.wait()
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}")
    return Cost(wall, _children_cpu() - cpu, peak / 1e6)
