"""Holds a workspace to its memory and its disk, by watching them.

The kernel's limits for a process count what is merely reserved, which breaks sanitizers and threads, and
miss what is shared. Control groups and disk quotas need rights that most users lack.
"""

import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from envyard.sandbox.jobs.linux import call
from envyard.sandbox.keeper import changes, linux, processes
from envyard.sandbox.keeper.linux import open_in, open_path
from envyard.sandbox.keeper.machine import LEAST_SIZE, free_disk, memory_now, sizes_in, total_memory
from envyard.sandbox.keeper.view import View

_FASTEST = 4 * 2**30  # bytes a second, at which programs take memory or disk
_SHORTEST, _LONGEST, _IDLE = 0.005, 0.25, 2.0  # seconds between two looks
_SPARE_MEMORY, _SPARE_DISK = 0.1, 2 * 2**30  # what workspaces leave to the machine: a share, and bytes


class Quota:
    """The limits of one view. `notices` say what was done to keep them. A `fault` is the machine's own."""

    def __init__(self, view: View, memory: int) -> None:
        # With more, a workspace could make its own fault look like the machine's.
        self.view, self.memory, self.disk = view, min(memory, total_memory() * 3 // 4), view.most_disk
        self.notices: set[str] = set()
        self.fault = ""
        self._used = self._perhaps_more = 0
        self._free: tuple[int, int] | None = None
        self._next_count = 0.0

    def check_memory(self, folders: dict[int, str]) -> int:
        """Kill the largest process if all of them have too much. Gives the room that is left."""
        available, shared = memory_now()
        held = {
            pid: sum(sizes_in(f"{at}/status", b"RssAnon", b"RssShmem", b"VmSwap", b"VmPTE"))
            for pid, at in folders.items()
        }
        used = sum(held.values())
        if used + shared > self.memory:  # only then is the exact sum worth its cost
            for pid, at in folders.items():
                if used > self.memory and len(folders) > 2:
                    sizes = sum(sizes_in(f"{at}/smaps_rollup", b"Pss_Anon", b"Pss_Shmem", b"SwapPss"))
                    held[pid] = sizes + sum(sizes_in(f"{at}/status", b"VmPTE"))
            for pid, size in _nameless(folders, in_memory=True):
                held[pid] += size
            used = sum(held.values()) + _detached_segments()
        if used > self.memory and held:
            processes.kill(max(held, key=held.__getitem__))
            self.notices.add(f"Out of memory: a process was killed at the limit of {self.memory >> 20} MB.")
        elif available < min(used, _SPARE_MEMORY * total_memory()):  # so the largest workspace goes first
            self._give_way("memory")
        return min(self.memory - used, available // 2)

    def check_disk(self, folders: dict[int, str]) -> int:
        """Cut the newest files if all of them take too much. Gives the room that is left."""
        if self.disk is None:
            return self.memory
        free = free_disk(self.view.storage)
        before, self._free = self._free or free, free
        self._perhaps_more += max(0, before[0] - free[0]) + LEAST_SIZE * max(0, before[1] - free[1])
        is_due = time.monotonic() > self._next_count or free[0] < _SPARE_DISK
        if self._used + self._perhaps_more > self.disk or (is_due and self._perhaps_more):
            began = time.monotonic()
            self._used, self._perhaps_more = self._count_and_cut(folders, self.disk), 0
            self._next_count = began + max(2, 50 * (time.monotonic() - began))
            if free[0] < min(self._used, _SPARE_DISK):
                self._give_way("disk space")
        return max(self.disk - self._used - self._perhaps_more, self.disk // 16)

    def _count_and_cut(self, folders: dict[int, str], most: int) -> int:
        found, is_too_deep = {}, False
        for point, upper in self.view.uppers.items():
            for path, entry in changes.walk(upper):
                is_too_deep |= entry is None
                if entry:
                    found[os.path.join(point, path)] = entry
        sizes = {entry.st_ino: max(entry.st_blocks * 512, LEAST_SIZE) for entry in found.values()}
        deleted = list(_nameless(folders, in_memory=False))
        used = sum(sizes.values()) + sum(size for _, size in deleted)
        if used > most or is_too_deep:
            self.notices.add(f"No space left on device: the newest files were cut to fit {most >> 20} MB.")
            for pid, size in deleted:
                processes.kill(pid)
                used -= size
            cut = set()
            for path in sorted(found, key=lambda each: (found[each].st_ctime_ns, each), reverse=True):
                if used > most:
                    used -= _cut(self.view.raw, path, found[path], used - most)
                    cut.add(path)
            for pid, link in _open_files(folders):
                with suppress(OSError):
                    if used > most or is_too_deep or os.readlink(link).removesuffix(" (deleted)") in cut:
                        processes.kill(pid)
        return used

    def _give_way(self, what: str) -> None:
        self.fault = f"The machine ran short of {what}, so the workspace was ended. Lower the concurrency."
        self.view.kill_after(0)


def _cut(root: str, path: str, entry: os.stat_result, excess: int) -> int:
    """Shorten a file or remove it, and give the bytes that this has freed."""
    size, (parent, name) = entry.st_blocks * 512, os.path.split(path)
    with suppress(OSError), open_path(root) as top:
        if stat.S_ISREG(entry.st_mode) and size > excess + LEAST_SIZE and entry.st_size > excess:
            with open_in(top, path, os.O_WRONLY | os.O_NONBLOCK) as file:
                os.ftruncate(file, min(entry.st_size, size) - excess - LEAST_SIZE)
            return excess
        with open_in(top, parent) as folder:
            (os.rmdir if stat.S_ISDIR(entry.st_mode) else os.unlink)(name, dir_fd=folder)
        return max(size, LEAST_SIZE) // (1 if stat.S_ISDIR(entry.st_mode) else entry.st_nlink)
    return 0


def _open_files(folders: dict[int, str]) -> Iterator[tuple[int, str]]:
    for pid, folder in folders.items():
        with suppress(OSError):
            yield from ((pid, f"{folder}/fd/{name}") for name in os.listdir(f"{folder}/fd"))


def _nameless(folders: dict[int, str], in_memory: bool) -> Iterator[tuple[int, int]]:
    """The size of each open file that no folder has, with a process that holds it."""
    seen = set()
    for pid, link in _open_files(folders):
        with suppress(OSError):
            name = os.readlink(link)
            if name.endswith(" (deleted)") and name.startswith("/memfd:") == in_memory:
                file = os.stat(link)
                if (file.st_dev, file.st_ino) not in seen:
                    seen.add((file.st_dev, file.st_ino))
                    [mapped] = sizes_in(f"{folders[pid]}/status", b"RssShmem") if in_memory else [0]
                    yield pid, max(0, file.st_blocks * 512 - mapped)


def _detached_segments() -> int:
    """System V's shared memory outlasts the processes that use it."""
    rows = map(bytes.split, linux.read("/proc/sysvipc/shm").splitlines()[1:])
    return sum(int(row[-2]) for row in rows if row[6] == b"0")


class Watchdog:
    """A thread that looks the more often, the nearer a view is to a limit. Hold `lock` to change one."""

    def __init__(self, quotas: dict[int, Quota]) -> None:
        self.lock, self._quotas = threading.Lock(), quotas
        self._woken, self._busy_until = threading.Event(), 0.0
        ready = threading.Event()
        threading.Thread(target=self._watch, args=[ready], daemon=True).start()
        ready.wait()

    def wake(self) -> None:
        """A command is running, or is about to."""
        was_idle, self._busy_until = time.monotonic() > self._busy_until, time.monotonic() + 1
        if was_idle:
            self._woken.set()

    def _watch(self, ready: threading.Event) -> None:
        call("unshare", linux.OWN_ROOT_AND_FOLDER)  # since the main thread goes `inside`
        ready.set()
        while True:
            pause = _IDLE
            with self.lock:
                for quota in self._quotas.values():
                    with suppress(OSError):
                        pause = min(pause, self._look(quota))
            self._woken.wait(pause)
            self._woken.clear()

    def _look(self, quota: Quota) -> float:
        folders = quota.view.processes()
        room = min(quota.check_memory(folders), quota.check_disk(folders))
        is_idle = len(folders) < 2 and time.monotonic() > self._busy_until
        return _IDLE if is_idle else min(max(room / _FASTEST, _SHORTEST), _LONGEST)
