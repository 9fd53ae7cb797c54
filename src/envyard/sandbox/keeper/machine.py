"""What the machine has left of memory and disk, within any control group, and where workspaces write."""

import fcntl
import os
import time
from contextlib import suppress
from functools import cache

from envyard.sandbox.jobs.linux import mount
from envyard.sandbox.keeper import files, linux
from envyard.sandbox.keeper.linux import closing

# By version: where the groups are; the files with the limit and the use; and the cache that can be dropped.
_VERSIONS = {
    b"": ("/sys/fs/cgroup", "memory.max", "memory.current", b"\nfile "),
    b"memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", b"\ntotal_cache "),
}

LEAST_SIZE = 4096  # that a file counts for, however small it is
_SMALL = 64 * 2**20


def sizes_in(path: str, *names: bytes) -> list[int]:
    """The bytes that a file of /proc gives for each name."""
    text = linux.read(path)
    return [1024 * _number_after(text, b"\n" + name + b":") for name in names]


def _number_after(text: bytes, name: bytes) -> int:
    return int([*text.partition(name)[2].split(None, 1), b"0"][0])


@cache
def _tightest_group() -> tuple[int, str, str, bytes]:
    """Find the cgroup with the lowest memory limit. The machine itself counts as one with no folder."""
    found = [(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"), "", "", b"")]
    for _, kind, path in (line.split(b":", 2) for line in linux.read("/proc/self/cgroup").splitlines()):
        top, limit, use, cached = _VERSIONS.get(kind) or ("", "", "", b"")
        parts = os.fsdecode(path).split("/") if top else []
        for folder in (top + "/".join(parts[: depth + 1]) for depth in range(len(parts))):
            if (most := linux.read(f"{folder}/{limit}").strip()).isdigit():
                found.append((int(most), folder, use, cached))
    return min(found)


def total_memory() -> int:
    return _tightest_group()[0]


def memory_now() -> tuple[int, int]:
    """The bytes that are available, and those that are in shared memory."""
    available, shared = sizes_in("/proc/meminfo", b"MemAvailable", b"Shmem")
    most, folder, use, cached = _tightest_group()
    if folder:
        droppable = max(0, _number_after(linux.read(f"{folder}/memory.stat"), cached) - shared)
        available = min(available, most - int(linux.read(f"{folder}/{use}") or 0) + droppable)
    return available, shared


def free_disk(path: str) -> tuple[int, int]:
    """Bytes, and inodes."""
    about = os.statvfs(path)
    return about.f_bavail * about.f_frsize, about.f_favail


class Storage:
    """Where a workspace's changes lie: on disk, unless they are limited to very little."""

    def __init__(self, name: str) -> None:
        self._own = f"disk/{name}"
        os.mkdir(self._own)
        fcntl.flock(os.open(self._own, os.O_RDONLY), fcntl.LOCK_EX)  # for as long as the keeper lives
        self.is_usable = True  # an overlay cannot write to some file systems, such as NFS or another overlay

    def folder(self, name: str, size: int) -> tuple[str, int | None]:
        """A new folder, and the size that must be watched there, if the kernel does not keep to one."""
        if size > _SMALL and self.is_usable:
            os.mkdir(path := f"{self._own}/{name}")
            # With more, a workspace could make its own fault look like the machine's.
            return path, min(size, max(free_disk(path)[0] // 3, _SMALL))
        os.makedirs(path := f"memory/{name}")
        size = min(size, total_memory() // 4)
        mount(b"tmpfs", path.encode(), 0, b"mode=755,size=%d,nr_inodes=%d" % (size, size // LEAST_SIZE + 256))
        return path, size if size > _SMALL else None

    def drop(self, path: str) -> None:
        linux.unmount(path) if path.startswith("memory/") else _remove(path)

    def close(self) -> None:
        """Remove this keeper's storage, and any that killed keepers have left."""
        _remove(self._own)
        for name in os.listdir("disk"):
            with suppress(OSError), closing(os.open(f"disk/{name}", os.O_RDONLY)) as folder:
                if os.fstat(folder).st_mtime < time.time() - 60:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(f"disk/{name}")


def _remove(path: str) -> None:
    files.remove(path)
    if os.path.exists(path):  # it is too deep for its paths to be named
        os.waitpid(os.posix_spawn("/bin/rm", ["rm", "-rf", path], {}), 0)
