"""The parent's view of one worker: what it has been sent, and how it is doing."""

import asyncio
import mmap
import signal
from dataclasses import dataclass

from envyard.core.system import MEMORY_LIMIT, STEP_TIMEOUT, kill
from envyard.core.types import Failure
from envyard.workers.calls import Call
from envyard.workers.launcher import Process
from envyard.workers.wire import BEAT, LEAVING, REVOKED, RUNNING, STARTED

STALLED_AFTER = 0.05
_GRACE = 0.5  # for a dismissed worker to show that it has heard


@dataclass(slots=True, eq=False)
class Job:
    """A call on its way, with the future of whoever waits for it."""

    call: Call
    future: "asyncio.Future[bytes]"
    pinned: bool
    queued_at: float = 0.0
    estimate: float = 0.0


@dataclass(frozen=True)
class Limits:
    seconds: float = STEP_TIMEOUT
    memory_mb: int = MEMORY_LIMIT


class Worker:
    """A worker process and its unanswered jobs. `watch` keeps their deadline and memory cap."""

    def __init__(self, process: Process, limits: Limits, exclusive: bool) -> None:
        self.process = process
        self.exclusive = exclusive
        self.jobs: dict[int, Job] = {}
        self.load = 0.0  # the seconds that its jobs are expected to take
        self.episodes = 0
        self.stuck = 0.0  # seconds since its last sign of life, while it has had work
        self.ending = False
        self.verdict: tuple[Job | None, Failure] | None = None  # whose fault its end is, and what fault
        self._limits = limits
        self._beat = -1
        self._memory_at_start = self._memory_at_call = self._memory_mb()

    @property
    def stalled(self) -> bool:
        return self.stuck > STALLED_AFTER

    @property
    def running(self) -> Job | None:
        return self.jobs.get(self.process.slot[RUNNING])

    def send(self, job: Job) -> None:
        movable = not job.pinned or job.call.replay_cost is not None
        self.jobs[self.process.link.send(job.call.op, job.call.payload, movable)] = job
        job.call.worker = self
        self.load += job.estimate
        self.episodes += job.call.opens

    def take(self, number: int) -> Job | None:
        job = self.jobs.pop(number, None)
        if job:
            self.load = self.load - job.estimate if self.jobs else 0.0
            self.stuck = 0.0
        return job

    def queued(self) -> list[Job]:
        started = self.process.slot[STARTED]
        return [job for number, job in self.jobs.items() if number > started]

    def revoke(self) -> list[Job]:
        """Withdraw the movable calls that it has not started. The worker will skip each of them."""
        slot, stuck = self.process.slot, self.stuck
        slot[REVOKED] = self.process.link.last_number
        started = slot[STARTED]  # read after the write above, so that no call both runs and is withdrawn
        numbers = [
            number
            for number, job in self.jobs.items()
            if number > started and (not job.pinned or job.call.replay_cost is not None)
        ]
        jobs = [job for number in numbers if (job := self.take(number))]
        self.stuck = stuck
        return jobs

    def watch(self, elapsed: float) -> None:
        """Keep its deadline and its memory cap. Called every few hundredths of a second."""
        slot = self.process.slot
        fresh = slot[BEAT] != self._beat
        self._beat = slot[BEAT]
        self.stuck = 0.0 if fresh or not (self.jobs or self.ending) else self.stuck + elapsed
        if self.ending:
            job = self.running
            closing = slot[RUNNING] == LEAVING or (job and job.call.op == "close" and not self.verdict)
            if self.stuck > (self._limits.seconds if closing else _GRACE):
                kill(self.process.pid)
        elif self.stuck > self._limits.seconds + (0 if self.running else _GRACE):
            why = f"The environment took more than {self._limits.seconds:g} s."
            self.verdict = self.running, Failure("StepTimeout", why)
            self.dismiss()
        elif self.jobs:
            self._watch_memory(fresh)

    def _watch_memory(self, fresh: bool) -> None:
        now, cap = self._memory_mb(), self._limits.memory_mb
        if now - self._memory_at_start > cap:
            # Memory that many episodes piled up is not the fault of the one that is running now.
            culprit = self.running if not fresh and now - self._memory_at_call > cap / 2 else None
            self.verdict = culprit, Failure("MemoryLimit", f"The environment used more than {cap} MB.")
            self.ending = True
            kill(self.process.pid)
        elif fresh:
            self._memory_at_call = now

    def dismiss(self) -> None:
        """Have it close its episodes and exit. `watch` kills it if it does not."""
        if not self.ending:
            self.ending, self.stuck = True, 0.0
            kill(self.process.pid, signal.SIGTERM)

    def uses_cpu(self) -> bool:
        """Whether it, or a process that it may be waiting for, is computing."""
        pid = self.process.pid
        family = [pid, *map(int, _proc(pid, f"task/{pid}/children").split())]
        return any(_proc(member, "stat").rpartition(b")")[2][:3] == b" R " for member in family)

    def _memory_mb(self) -> float:
        fields = _proc(self.process.pid, "statm").split()
        return int(fields[1]) * mmap.PAGESIZE / 2**20 if fields else 0.0


def _proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(1024)
    except OSError:
        return b""
