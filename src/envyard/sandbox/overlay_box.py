"""A workspace on bubblewrap.

An outer bubblewrap mounts a tmpfs of the disk quota's size, and puts what the workspace is to see where
its root can reach it. An inner one makes the workspace of those, with its changes going to the tmpfs.
"""

import mmap
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from envyard.core.errors import InfraError, UsageError
from envyard.core.system import in_background, kill
from envyard.sandbox import network
from envyard.sandbox.box import CAPABILITIES, USUAL_PATH, Box, Pipes, quote
from envyard.sandbox.bubblewrap import cannot_confine, end, find_bubblewrap
from envyard.sandbox.images import flattened
from envyard.sandbox.processes import family, read_proc
from envyard.sandbox.users import ROOTS_FIRST_ID, Users, user_namespace

_STAGE = "/sys"  # a folder that every machine has, and from which a workspace needs nothing
_DISK = f"{_STAGE}/disk"
# Only a folder that is made anew can be written to, as the machine's own belong to an id from outside.
_WRITABLE = (
    "bin sbin lib share include local local/bin local/sbin local/lib local/share local/include".split()
)
_OF_THE_MACHINE = ("/etc/alternatives", "/etc/ld.so.cache")
_FURNISH = r"""mkdir -p /root /home /opt /var/tmp /var/log && chmod 1777 /tmp /var/tmp
printf 'root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n' > /etc/passwd
printf 'root:x:0:\nnogroup:x:65534:\n' > /etc/group"""


class OverlayBox(Box):
    async def start(self) -> None:
        settings, bwrap, root = self.settings, find_bubblewrap(), None
        self.variables = {"PATH": f"{os.path.dirname(sys.executable)}:{USUAL_PATH}"}
        if settings.image:
            if not has_overlays():
                raise UsageError("An image needs bubblewrap 0.11 or later, or else podman or Docker.")
            image = await in_background(lambda: flattened(settings.image or ""))
            root, self.variables, self.workdir = image.root, image.variables, image.workdir
        with user_namespace() as users:
            self._launch_in(users, bwrap, root)
            self._enter = ["nsenter", *([] if users.from_root else ["--user", "--preserve-credentials"])]
            furnish = "true" if root else _FURNISH.replace("\n", "; ")
            try:
                await self.do(f"{furnish}; echo 127.0.0.1 localhost workspace > /etc/hosts")
            except InfraError as error:
                raise cannot_confine(str(error).partition(": ")[2]) from None
            self.limits = {"time", "output", "memory", "disk"} | (
                {"processes"} if users.from_root or os.geteuid() else set()
            )
            if settings.network:
                self._pipes += await in_background(lambda: network.connect(self._inside()[0], users))
                await self.do(
                    f"rm -f /etc/resolv.conf; echo nameserver {network.NAMESERVER} > /etc/resolv.conf"
                )

    def _launch_in(self, users: Users, bwrap: str, root: Path | None) -> None:
        outer = [bwrap, "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", _STAGE]
        outer += ["--size", str(self.settings.disk_mb * 2**20), "--tmpfs", _DISK, "--dir", f"{_STAGE}/empty"]
        inner = [bwrap, "--die-with-parent", "--as-pid-1", "--hostname", "workspace", "--cap-drop", "ALL"]
        inner += [f"--unshare-{kind}" for kind in ("pid", "net", "ipc", "uts", "cgroup-try")]
        inner += [word for name in CAPABILITIES for word in ("--cap-add", f"CAP_{name}")]

        def folder(name: str) -> str:
            outer.extend(["--dir", f"{_DISK}/{name}"])
            return f"{_DISK}/{name}"

        def staged(path: str | Path) -> str:
            outer.extend(["--ro-bind", str(path), place := f"{_STAGE}/{len(outer)}"])
            return place

        if root:
            inner += ["--overlay-src", staged(root), "--overlay", folder("root"), folder("work"), "/"]
        else:
            inner += ["--bind", folder("root"), "/", "--dir", "/tmp", "--dir", "/etc", *_top_links()]
            if has_overlays() and not _has_mounts_below("/usr"):
                inner += ["--overlay-src", "/usr", "--overlay", folder("usr"), folder("work"), "/usr"]
                for name in _WRITABLE:
                    if not os.path.islink(f"/usr/{name}"):
                        folder(f"usr/{name}")
            else:
                inner += ["--ro-bind", "/usr", "/usr"]
            certificates = ("/etc/ssl/certs", "/etc/pki") if self.settings.network else ()
            for path in (*_OF_THE_MACHINE, *certificates):
                inner += ["--ro-bind-try", path, path]
        for path in [*([] if root else python_folders()), *self.settings.visible]:
            inner += ["--dir", os.path.dirname(path), "--ro-bind", staged(path), path]
        for path in [] if root else _private_folders():
            inner += ["--ro-bind", f"{_STAGE}/empty", path]
        inner += [
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--bind",
            folder("shm"),
            "/dev/shm",
            "--remount-ro",
            "/dev",
        ]

        if users.from_root:
            hand_over = f'chown -R {ROOTS_FIRST_ID}:{ROOTS_FIRST_ID} {_DISK} && exec "$@"'
            inner[0] = bwrap if bwrap.startswith("/usr/") else staged(bwrap)
            command = [*outer, "sh", "-c", hand_over, "sh", *users.enter, *inner]
        else:
            command = [*users.enter, *outer, *inner]
        (self._unread, stdin), (stdout, out), (stderr, err) = os.pipe(), os.pipe(), os.pipe()
        self._shell, self._theirs = Pipes(stdin, stdout, stderr), (self._unread, out, err)
        self._pipes += [os.fdopen(fd, "rb", 0) for fd in (*self._shell, self._unread)]
        try:
            self._launch([*command, "--chdir", "/"], self._theirs, {"PATH": USUAL_PATH})
        finally:
            os.close(out)
            os.close(err)

    async def start_shell(self, script: str) -> Pipes:
        reading = os.open(f"/proc/self/fd/{self._unread}", os.O_RDONLY | os.O_NONBLOCK)
        with suppress(BlockingIOError):  # what the last shell did not live to read
            os.read(reading, 1 << 20)
        os.close(reading)
        ends = " ".join(f"{number}<&{fd}-" for number, fd in enumerate(self._theirs))
        await self.do(f"{{ eval {quote(script)}; }} {ends} &")
        return self._shell

    async def listen(self) -> socket.socket:
        return await in_background(lambda: network.listener(self._inside()[0], self._enter))

    def _inside(self) -> list[int]:
        return list(family(self.process.pid))[2:]

    def check_memory(self) -> None:
        """The limit of each process is the kernel's. This keeps the sum, by killing the largest."""
        pages = {pid: read_proc(pid, "statm").split() for pid in self._inside()[1:]}
        sizes = {pid: (int(each[1]) - int(each[2])) * mmap.PAGESIZE for pid, each in pages.items() if each}
        if sum(sizes.values()) > self.settings.memory_mb * 2**20:
            kill(max(sizes, key=sizes.__getitem__))

    def close(self) -> None:
        self._close_pipes()
        if hasattr(self, "process"):
            end(self.process, depth=2)


@cache
def has_overlays() -> bool:
    return b"--overlay-src" in subprocess.run([find_bubblewrap(), "--help"], capture_output=True).stdout


@cache
def _has_mounts_below(folder: str) -> bool:
    """The kernel then lets no user make an overlay of it."""
    return f" {folder}/" in "".join(
        f" {line.split()[1]}" for line in Path("/proc/mounts").read_text().splitlines()
    )


def _top_links() -> Iterator[str]:
    for path in filter(os.path.exists, ("/bin", "/sbin", "/lib", "/lib32", "/lib64")):
        yield from (
            ("--symlink", os.readlink(path), path) if os.path.islink(path) else ("--ro-bind", path, path)
        )


@cache
def python_folders() -> list[str]:
    """This Python and its packages, without whatever else its venv's folder holds."""
    link = os.path.join(os.path.dirname(sys.executable), _link_target(sys.executable))
    prefixes = (sys.base_prefix, os.path.realpath(sys.base_prefix), str(Path(link).parents[1]), sys.prefix)
    paths = (
        os.path.join(prefix, name) for prefix in prefixes for name in ("bin", "lib", "lib64", "pyvenv.cfg")
    )
    is_shown = ("/usr/", "/bin", "/lib")
    return [path for path in dict.fromkeys(paths) if os.path.exists(path) and not path.startswith(is_shown)]


def _link_target(path: str) -> str:
    target = os.readlink(path) if os.path.islink(path) else path
    return target if os.path.isabs(target) else _link_target(os.path.join(os.path.dirname(path), target))


def _private_folders() -> list[str]:
    """Those inside the visible ones that may hold the user's project, or the bundled tasks' solutions."""
    shown, own = ("/usr/", *(f"{path}/" for path in python_folders())), Path(__file__).parents[1]
    paths = ("/usr/src", "/usr/local/src", str(own), os.getcwd() if os.getcwd().count("/") > 2 else "")
    private = [path for path in paths if path.startswith(shown) and os.path.isdir(path)]
    are_free = (path for path in private if not f"{sys.prefix}/".startswith(f"{path}/"))
    return [path for path in are_free if not any(path.startswith(f"{other}/") for other in private)]
