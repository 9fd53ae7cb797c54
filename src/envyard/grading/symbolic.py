"""Symbolic comparison, in helper processes: sympy can run for hours, and only a process can be stopped."""

import atexit
import importlib.util
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

from envyard.core.errors import InfraError, require

# The helper stops itself by CPU time, so that a busy machine changes no verdict. Windows cannot count that.
_WALL_SECONDS = 3.0 if os.name == "nt" else 120.0

_idle: list["subprocess.Popen[bytes]"] = []
_places = threading.BoundedSemaphore(os.cpu_count() or 1)


@lru_cache(maxsize=4096)
def equal(pred: str, gold: str) -> bool:
    """False too if it takes too long to tell."""
    with _places:
        helper = _take()
        assert helper.stdin is not None and helper.stdout is not None
        timer = threading.Timer(_WALL_SECONDS, helper.kill)
        verdict = b""
        try:
            timer.start()
            helper.stdin.write(json.dumps([pred, gold]).encode() + b"\n")
            verdict = helper.stdout.readline().strip()
        finally:
            timer.cancel()
            timer.join()
            if verdict:
                _idle.append(helper)
            else:
                _end(helper)
        return verdict == b"yes"


def _take() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        while (helper := _idle.pop()).poll() is not None:
            _end(helper)
        return helper
    if importlib.util.find_spec("math_verify") is None:
        require("math_verify", "math")
    command = [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "symbolic_helper.py")]
    env = {**os.environ, "PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    helper = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
    assert helper.stdout is not None
    if helper.stdout.readline().strip() != b"ready":
        _end(helper)
        raise InfraError("The symbolic grader did not start. Its error is on standard error, or in env.log.")
    return helper


def _end(helper: "subprocess.Popen[bytes]") -> None:
    with helper:
        helper.kill()


@atexit.register
def _end_all() -> None:
    while _idle:
        _end(_idle.pop())


def _forget() -> None:
    """A fork must not talk to its parent's helpers."""
    global _places
    _idle.clear()
    _places = threading.BoundedSemaphore(os.cpu_count() or 1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
