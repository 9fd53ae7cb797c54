"""Other processes: how one ended, what it is doing, how much time it has had, and keeping some warm."""

import atexit
import os
import signal
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Generic

from envyard.util.calling import T
from envyard.util.errors import InfraError
from envyard.util.system import off_the_clock

_LONGEST_GAP = 0.5  # between two readings. A longer one means that the reader was itself suspended.
_PROGRESS = 0.05  # seconds of CPU that show that a process is not starved
_HELD_UP = b"RDTt"  # the states of a thread that wants a CPU, waits for the disk, or is stopped


class FairClock:
    """Runs while a process and its descendants compute or wait of their own accord.

    It stands still while they are stopped or queue for a CPU. Call `read` several times a second.
    Without Linux's /proc it is the wall clock, less the reader's own suspensions.
    """

    def __init__(self, pid: int) -> None:
        self.seconds = 0.0
        self.own_cpu = self.family_cpu = 0.0  # the part of those seconds that was computing
        self.denied = 0.0  # wall seconds for which they have wanted to compute, and hardly could
        self._pid = pid
        self._cpu = 0.0, 0.0
        self._gained = 0.0
        self.skip()

    def skip(self) -> None:
        """Leave out the time since the last reading."""
        self._read_at, self.denied = os.times().elapsed, 0.0  # a clock that freezegun leaves alone

    def read(self) -> float:
        now = os.times().elapsed
        elapsed, self._read_at = min(now - self._read_at, _LONGEST_GAP), now
        members = list(family(self._pid))
        cpu = _cpu_seconds(self._pid, reaped=False), sum(_cpu_seconds(each, reaped=True) for each in members)
        own, everyones = (min(elapsed, max(0.0, new - old)) for new, old in zip(cpu, self._cpu, strict=True))
        self._cpu = cpu
        self.own_cpu += own
        self.family_cpu += everyones
        self._gained += everyones
        is_held_up = _any_thread(members, _HELD_UP)
        self.seconds += everyones if is_held_up else elapsed
        self.denied += elapsed
        if not is_held_up or self._gained >= _PROGRESS:
            self.denied = self._gained = 0.0
        return self.seconds

    def has_passed(self, seconds: float, patience: float, what: str) -> bool:
        """Tell whether a time limit is up. Raises `InfraError` after `patience` seconds with no CPU."""
        if self.read() < seconds and self.denied > patience:
            raise InfraError(f"{what} was stopped or got no CPU for {self.denied:.0f} s.")
        return self.seconds >= seconds


def read_proc(pid: int, name: str) -> bytes:
    """Read a file of /proc. It is empty if the process has gone, or this is not Linux."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(1 << 14)
    except OSError:
        return b""


def _stat(pid: int, name: str = "stat") -> list[bytes]:
    return read_proc(pid, name).rpartition(b")")[2].split()


def state_of(pid: int) -> bytes:
    """Get a process's state as ps shows it: R, S, T for stopped, Z for dead. It is empty if unknown."""
    return b"".join(_stat(pid)[:1])


def _threads(pid: int) -> list[str]:
    with suppress(OSError):
        return os.listdir(f"/proc/{pid}/task")
    return []


def children(pid: int) -> list[int]:
    return [int(child) for each in _threads(pid) for child in read_proc(pid, f"task/{each}/children").split()]


def family(pid: int) -> Iterator[int]:
    """The process and its descendants."""
    members = [pid]
    while members:
        yield members[-1]
        members += children(members.pop())


def memory_of(pids: list[int]) -> int:
    """The bytes that these processes hold together. A page that several of them share counts once."""
    rollups = (read_proc(pid, "smaps_rollup").partition(b"Pss:")[2].split() for pid in pids)
    return 1024 * sum(int(fields[0]) for fields in rollups if fields)


def is_computing(pid: int) -> bool:
    """Whether it, or a descendant that it may be waiting for, has or wants a CPU."""
    return _any_thread(list(family(pid)), b"R")


def _any_thread(pids: list[int], states: bytes) -> bool:
    stats = (_stat(pid, f"task/{thread}/stat") for pid in pids for thread in _threads(pid))
    return any(stat and stat[0] in states for stat in stats)


def _cpu_seconds(pid: int, reaped: bool) -> float:
    ticks = sum(map(int, _stat(pid)[11 : 15 if reaped else 13]))
    return ticks and ticks / os.sysconf("SC_CLK_TCK")


def signal_of(code: int) -> str | None:
    """The signal that an exit code tells of, in Python's way or a shell's."""
    with suppress(ValueError):
        return signal.Signals(-code if code < 0 else code - 128).name
    return None


def describe_exit(code: int) -> str:
    return f"was killed by {name}" if (name := signal_of(code)) else f"exited with code {code}"


def was_signalled(code: int) -> bool:
    """Whether a process ended as it does when a person, a scheduler or the kernel's OOM killer ends it."""
    return signal_of(code) in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class WarmPool(Generic[T]):
    """Helpers that are slow to start, by key. They end at exit, and a fork never talks to its parent's."""

    def __init__(self, close: Callable[[T], object], disown: Callable[[T], object] = id) -> None:
        self._idle = defaultdict[Hashable, list[T]](list)
        atexit.register(self._drain, close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self._drain(disown))

    def take(self, start: Callable[[], T], key: Hashable = None) -> T:
        """Get an idle helper, or start one in time that no episode is charged for."""
        try:
            return self._idle[key].pop()
        except IndexError:
            with off_the_clock():
                return start()

    def put_back(self, helper: T, key: Hashable = None) -> None:
        self._idle[key].append(helper)

    def _drain(self, end: Callable[[T], object]) -> None:
        while self._idle:
            for helper in self._idle.popitem()[1]:
                end(helper)
