"""The parent's view of one worker: what it has been sent, how it is doing, and whose fault its end is."""

import asyncio
import mmap
import signal

from msgspec import Struct

from envyard.core.types import EnvError, Failure
from envyard.sandbox.processes import FairClock, describe_exit, read_proc, was_signalled
from envyard.util.system import Placement, kill
from envyard.workers import wire
from envyard.workers.calls import Blame, Call, Lost
from envyard.workers.launcher import Process

STALLED_AFTER = 0.05
LARGE = 2**18  # bytes of a call, which costs more to send again than to wait for
_GRACE = 0.5  # for a dismissed worker to show that it has heard
_READ_EVERY = 0.1  # seconds between readings of the clock, which are too dear for calls that are quick
_LEAST_PATIENCE = 5.0  # with a worker that gets no CPU


class PendingCall(Struct, eq=False):
    """A call on its way, with the future of whoever waits for it."""

    call: Call
    future: "asyncio.Future[bytes]"
    pinned: bool
    is_large: bool
    is_movable: bool  # to another worker, until it has started
    queued_at: float = 0.0
    sent_at: float = 0.0  # by its worker's `age`
    estimate: float = 0.0
    cpu: float = 0.0  # seconds that it alone can have spent


class Worker:
    """A worker process and its unanswered jobs. `watch` keeps their deadline and memory cap."""

    def __init__(self, process: Process, placement: Placement, exclusive: bool) -> None:
        self.process = process
        self.exclusive = exclusive
        self.jobs: dict[int, PendingCall] = {}
        self.load = 0.0  # the seconds that its jobs are expected to take
        self.episodes = 0
        self.stuck = 0.0  # seconds since its last sign of life, while it has had work
        self.idle = 0.0  # seconds for which it has had neither work nor an episode
        self.ending = False
        self._placement = placement
        self._clock = FairClock(process.pid)
        self._age = self._read_at = self._beat_at = 0.0
        self._beat = -1
        self._finding: tuple[Failure, PendingCall | None, Blame] | None = None  # why it was ended
        self._memory_at_start = self._memory_at_call = self._memory_mb()

    @property
    def stalled(self) -> bool:
        return self.stuck > STALLED_AFTER

    @property
    def running(self) -> PendingCall | None:
        return self.jobs.get(self.process.slot[wire.RUNNING])

    @property
    def is_receiving(self) -> bool:
        return not self.running and any(job.is_large for job in self.queued())

    def send(self, job: PendingCall) -> None:
        self.jobs[self.process.link.send(job.call.op, job.call.payload, job.is_movable)] = job
        job.call.worker, job.sent_at = self, self._age
        self.load += job.estimate
        self.episodes += job.call.opens
        self.idle = 0.0

    def take(self, number: int) -> PendingCall | None:
        job = self.jobs.pop(number, None)
        if job:
            self.load = self.load - job.estimate if self.jobs else 0.0
            self.stuck = 0.0
        return job

    def queued(self) -> list[PendingCall]:
        started = self.process.slot[wire.STARTED]
        return [job for number, job in self.jobs.items() if number > started]

    def revoke(self) -> list[PendingCall]:
        """Withdraw the movable calls that it has not started. The worker will skip each of them."""
        slot, stuck = self.process.slot, self.stuck
        slot[wire.REVOKED] = self.process.link.last_number
        started = slot[wire.STARTED]  # read after the write above, so that no call both runs and is withdrawn
        numbers = [number for number, job in self.jobs.items() if number > started and job.is_movable]
        jobs = [job for number in numbers if (job := self.take(number))]
        self.stuck = stuck
        return jobs

    def dismiss(self) -> None:
        """Have it close its episodes and exit. `watch` kills it if it does not."""
        if not self.ending:
            self.ending, self._beat_at = True, self._clock.seconds
            kill(self.process.pid, signal.SIGTERM)

    # Limits

    def watch(self, elapsed: float) -> None:
        """Called every few hundredths of a second."""
        slot = self.process.slot
        fresh, self._beat = slot[wire.BEAT] != self._beat, slot[wire.BEAT]
        # Withdrawn calls count until it has skipped them, or one that is stopped would look free.
        has_work = bool(self.jobs) or self.ending or slot[wire.STARTED] < self.process.link.last_number
        self._age += elapsed
        self.stuck = self.stuck + elapsed if has_work and not fresh else 0.0
        self.idle = 0.0 if has_work or self.episodes else self.idle + elapsed
        if self._age - self._read_at >= _READ_EVERY:
            self._read_clock()
        if fresh or not has_work:
            self._beat_at = self._clock.seconds
        if has_work:
            self._watch_time(self._clock.seconds - self._beat_at)
        if self.jobs and not self.ending:
            self._watch_memory(fresh)

    def _read_clock(self) -> None:
        clock, oldest = self._clock, next(iter(self.jobs.values()), None)
        is_slow = self.stuck or (oldest and oldest.sent_at < self._read_at)
        self._read_at = self._age
        if not is_slow or self.process.slot[wire.CLOCK_STOPS] > 0:
            clock.skip()
            return
        own, everyones = clock.own_cpu, clock.family_cpu
        self.process.slot[wire.CLOCK] = int(1000 * clock.read())
        if job := self._sole_tenant():
            job.cpu += clock.family_cpu - everyones
        elif job := self.running:
            job.cpu += clock.own_cpu - own

    def _sole_tenant(self) -> PendingCall | None:
        """The call that has the worker to itself, and so answers for all of its tasks and children."""
        jobs = iter(self.jobs.items())
        (number, job), (following, _) = next(jobs, (0, None)), next(jobs, (None, None))
        started = self.process.slot[wire.STARTED]
        is_alone = number <= started and (following is None or following > started)
        return job if job and is_alone and self.episodes <= (job.pinned or job.call.opens) else None

    def _watch_time(self, silence: float) -> None:
        limit, job = self._placement.step_timeout, self.running
        if self._clock.denied > (_LEAST_PATIENCE if self.ending else max(limit, _LEAST_PATIENCE)):
            why = f"The environment's process was stopped or got no CPU for {self._clock.denied:.0f} s."
            self._kill(Failure("WorkerStarved", why), job, Blame.NONE)
        elif self.ending:
            is_closing = job and job.call.op == "close" and not self._finding
            if silence > (limit if is_closing or self.process.slot[wire.RUNNING] == wire.LEAVING else _GRACE):
                kill(self.process.pid)
        elif silence > limit + (0 if job else _GRACE):
            self._finding = wire.overdue(limit), job or self._sole_tenant(), Blame.POSSIBLE
            self.dismiss()

    def _watch_memory(self, fresh: bool) -> None:
        now, cap = self._memory_mb(), self._placement.memory_limit
        if now - self._memory_at_start > cap:
            # Memory that many episodes piled up is not the fault of the one that is running now.
            is_own = not fresh and now - self._memory_at_call > cap / 2
            failure = Failure(wire.MEMORY_LIMIT, f"The environment used more than {cap} MB.")
            self._kill(failure, self.running if is_own else None, Blame.LIKELY)
        elif fresh:
            self._memory_at_call = now

    def _memory_mb(self) -> float:
        """Measure the worker's memory, without mapped files, which the kernel can take back at any time."""
        pages = [int(field) for field in read_proc(self.process.pid, "statm").split()]
        return (pages[1] - pages[2]) * mmap.PAGESIZE / 2**20 if pages else 0.0

    def _kill(self, failure: Failure, culprit: PendingCall | None, blame: Blame) -> None:
        self._finding = self._finding or (failure, culprit, blame)
        self.ending = True
        kill(self.process.pid)

    # Blame

    def verdict(self, job: PendingCall, failure: Failure, blame: Blame) -> Lost | EnvError:
        """A call that computed for its whole time limit need not be run again to be blamed."""
        if failure.error == wire.STEP_TIMEOUT and job.cpu > 0.9 * self._placement.step_timeout:
            return EnvError(failure, exhausted=True)
        return Lost(failure, blame)

    def verdicts(self, exit_code: int) -> list[tuple[PendingCall, Lost | EnvError]]:
        """What became of each of its jobs, now that it has died."""
        failure, culprit, blame = self._finding or self._cause_of_death(exit_code)
        bystander = Failure(wire.WORKER_LOST, f"The episode's worker was lost: {failure.message}")
        queued = set(self.queued())

        def verdict(job: PendingCall) -> Lost | EnvError:
            if job in queued:
                return Lost(bystander, Blame.UNSTARTED)
            if job is culprit:
                return self.verdict(job, failure, blame)
            if culprit is None and blame >= Blame.POSSIBLE:
                return Lost(failure, Blame.POSSIBLE)
            return Lost(bystander, Blame.NONE)

        return [(job, verdict(job)) for job in self.jobs.values()]

    def _cause_of_death(self, exit_code: int) -> tuple[Failure, PendingCall | None, Blame]:
        has_left = self.process.slot[wire.RUNNING] == wire.LEAVING  # in good order, as it does on SIGTERM
        how = "was told to stop" if has_left else describe_exit(exit_code)
        blame = Blame.SIGNAL if has_left or was_signalled(exit_code) else Blame.LIKELY
        culprit = self.running or self._sole_tenant()
        return Failure("WorkerCrash", f"The environment's process {how}."), culprit, blame
