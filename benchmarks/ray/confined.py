"""A real Ray cluster that can reach nothing: Ray queries cloud metadata addresses when it starts.

It lives in a network namespace with only loopback, and so does whatever connects to it. It also has a
PID namespace, so that ending one process ends it all.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

ADDRESS = "127.0.0.1:6379"

_PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_AS_ROOT = os.geteuid() == 0
_OWN_PROCESSES = ["--pid", "--fork", "--kill-child", "--mount-proc"]
_UNSHARE = ["unshare", *["--map-root-user"] * (not _AS_ROOT), "--net", *_OWN_PROCESSES]


def obstacle() -> str | None:
    """Why Ray cannot be confined on this machine, if it cannot."""
    if missing := [
        name for name in ("unshare", "nsenter", "ip", "ray") if not shutil.which(name, path=_PATH)
    ]:
        return f"{', '.join(missing)} not installed"
    command = [*_UNSHARE, "ip", "link", "set", "lo", "up"]
    done = subprocess.run(command, env={"PATH": _PATH}, capture_output=True, text=True)
    return done.stderr.strip() if done.returncode else None


class Confined:
    """The namespaces, with no Ray in them until `add_node`. To the nodes, the folder `hidden` is empty."""

    def __init__(self, env: dict[str, str] | None = None, hidden: Path | None = None) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # short, for the sockets in it
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self._env = {
            "PATH": _PATH,
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),  # this cluster's own
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_health_check_period_ms": "1000",
            "RAY_memory_monitor_refresh_ms": "0",
            **(env or {}),
        }
        self._started: list[subprocess.Popen[str]] = []
        self._nodes: subprocess.Popen[str] | None = None
        self._hidden = hidden
        hold = [*_UNSHARE, "sh", "-ec", "ip link set lo up; echo up; read -r _"]  # until this process ends
        pipe = subprocess.PIPE
        self._holder = subprocess.Popen(hold, env=self._env, stdin=pipe, stdout=pipe, text=True)
        if not self._holder.stdout or self._holder.stdout.readline() != "up\n":
            raise RuntimeError("The namespaces could not be made.")
        [self._init] = psutil.Process(self._holder.pid).children()
        if os.readlink(f"/proc/{self._init.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            raise RuntimeError("The namespace has this machine's network.")

    def start(self, command: Sequence[object], **options: Any) -> "subprocess.Popen[str]":
        """Start a program inside, in the current folder."""
        enter = ["nsenter", "-t", str(self._init.pid), "--net", "--pid", "--mount"]
        enter += ["--user", "--preserve-credentials"] * (not _AS_ROOT)
        inside = ["env", "-C", str(options.pop("cwd", os.getcwd())), *map(str, command)]
        env = self._env | options.pop("env", {})
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        self._started.append(subprocess.Popen([*enter, *inside], env=env, text=True, **options))
        return self._started[-1]

    def run(self, command: Sequence[object], **options: Any) -> "subprocess.CompletedProcess[str]":
        process = self.start(command, **options)
        said = process.communicate(timeout=180)
        return subprocess.CompletedProcess(process.args, process.returncode, *said)

    def add_node(self, name: str) -> psutil.Process:
        """The raylet of a new node, which has a cache of its own, and its name in `NODE`."""
        if self._nodes is None:
            hide = f"mount -t tmpfs none {shlex.quote(str(self._hidden))}; " if self._hidden else ""
            script = hide + shlex.join(
                ["exec", sys.executable, "-P", str(Path(__file__).with_name("nodes.py"))]
            )
            options = {"cwd": "/", "stdin": subprocess.PIPE, "stderr": subprocess.STDOUT}
            self._nodes = self.start(["unshare", "--mount", "sh", "-ec", script], **options)
        assert self._nodes.stdin and self._nodes.stdout
        print(name, file=self._nodes.stdin, flush=True)
        said = ""
        while not said.endswith(f"started {name}\n"):
            said += (line := self._nodes.stdout.readline())
            if not line:
                raise RuntimeError(f"Ray did not start: {said}")
        family = psutil.Process(self._nodes.pid).children()[0].children()
        return max((each for each in family if each.name() == "raylet"), key=psutil.Process.create_time)

    @staticmethod
    def kill(node: psutil.Process) -> None:
        """End a node and everything on it, without warning."""
        for process in (node, *node.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._init.kill()
        for process in (*self._started, self._holder):
            process.kill()
            process.communicate()
        shutil.rmtree(self.home, ignore_errors=True)
