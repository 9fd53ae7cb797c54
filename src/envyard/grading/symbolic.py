"""Symbolic comparison, in helper processes: sympy can run for hours, and only a process can be stopped."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

from envyard.sandbox.processes import WarmPool, signal_of, was_signalled
from envyard.util.errors import InfraError, require

_ATTEMPTS = 5 + (os.cpu_count() or 1)  # each idle helper may have been killed
_WINDOWS_SECONDS = 3.0  # elsewhere the helper stops itself by CPU time, which a busy machine does not change

_places = threading.BoundedSemaphore(os.cpu_count() or 1)


@lru_cache(maxsize=4096)
def equal(pred: str, gold: str) -> bool:
    """False too if the comparison uses up its CPU time, or crashes two helpers.

    A helper that is killed from outside is replaced, and if that goes on, this raises `InfraError`.
    """
    crashes = 0
    with _places:
        for _ in range(_ATTEMPTS):
            if (helper := _warm.take(_start)).poll() is not None:
                _end(helper)
                continue
            if verdict := _ask(helper, json.dumps([pred, gold]).encode() + b"\n"):
                _warm.put_back(helper)
                return verdict == b"yes"
            crashes += not was_signalled(helper.returncode)
            if signal_of(helper.returncode) == "SIGXCPU" or crashes == 2:
                return False
    raise InfraError("The symbolic grader's process keeps ending. Any error of its own is in env.log.")


def _start() -> "subprocess.Popen[bytes]":
    if importlib.util.find_spec("math_verify") is None:
        require("math_verify", "math")
    command = [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "symbolic_helper.py")]
    env = {**os.environ, "PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    helper = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
    _ask(helper, b"")  # it says when it is ready
    return helper


def _ask(helper: "subprocess.Popen[bytes]", question: bytes) -> bytes:
    """The helper's next line. If there is none, the helper has ended and has its `returncode`."""
    assert helper.stdin is not None and helper.stdout is not None
    answered, line = threading.Event(), b""

    def watch() -> None:
        while not answered.wait(_WINDOWS_SECONDS if os.name == "nt" else 1.0):
            if os.name != "nt":
                helper.send_signal(signal.SIGCONT)  # in case someone has stopped it
            elif question:
                helper.kill()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        with suppress(BrokenPipeError):
            unsent = question
            while unsent:
                unsent = unsent[helper.stdin.write(unsent) :]
        line = helper.stdout.readline().strip()
        if not line:
            helper.wait()
    finally:
        answered.set()
        watcher.join()
        if not line:
            _end(helper)
    return line


def _end(helper: "subprocess.Popen[bytes]") -> None:
    with helper:
        helper.kill()


def _renew_places() -> None:
    global _places
    _places = threading.BoundedSemaphore(os.cpu_count() or 1)


_warm = WarmPool(_end)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_places)
