"""Keeps a number of rollouts in flight. Each is handed on as it ends: none waits for another."""

import asyncio
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from envyard.core.policy import Policy
from envyard.core.types import Rollout, stop_on_bad_input
from envyard.policies.limits import OutOfBudget
from envyard.rollout.blocking import together
from envyard.rollout.group import Group
from envyard.rollout.sources import InOrder
from envyard.runs.journal import InPlay, Journal, Saved
from envyard.runs.store import Key

_OBJECTS_OF_A_ROLLOUT = 150  # that the garbage collector tracks, roughly


class Assignment(Struct):
    """The rollouts wanted of one task. Those in `saved` have been played, at least in part."""

    number: int
    wanted: Sequence[int]
    saved: dict[int, Saved] = {}
    group: "asyncio.Future[Group] | None" = None  # made by whichever of several rollouts starts first


@dataclass
class Scheduler:
    """Has `policy` play the tasks of `source`, and gives the finished rollouts to `take`."""

    source: InOrder
    policy: Policy
    seed: int | None
    take: Callable[[list[Rollout]], None]
    journal: Journal | None = None
    paid: dict[Key, InPlay | Rollout] = field(default_factory=dict)  # those with replies and no result yet

    async def run(self, assignments: Iterable[Assignment], concurrency: int) -> None:
        """Raises `UsageError` if the run cannot go on; what has been taken by then stands."""
        jobs = ((each, index) for each in assignments for index in each.wanted)
        young, *older = gc.get_threshold()
        # Rollouts come and go in waves, and a collection within a wave finds no garbage.
        gc.set_threshold(young and max(young, _OBJECTS_OF_A_ROLLOUT * concurrency), *older)
        try:
            for stop in filter(None, await together(self._work(jobs) for _ in range(concurrency))):
                raise stop
        finally:
            gc.set_threshold(young, *older)

    async def _work(self, jobs: Iterator[tuple[Assignment, int]]) -> OutOfBudget | None:
        try:
            for job, index in jobs:
                if len(job.wanted) > 1 and not job.group:
                    job.group = asyncio.create_task(self._group_for(job))
                group = await (job.group or self._group_for(job))
                if rollouts := await group.play(index, self.policy, job.saved.pop(index, None)):
                    self.take(rollouts)
                    group.forget(rollouts)
                for rollout in rollouts:
                    stop_on_bad_input(rollout.error)
        except OutOfBudget as stop:  # the replies that the others wait for are paid for: let them land
            return stop
        return None

    async def _group_for(self, job: Assignment) -> Group:
        task, size = await self.source.task_or_failure(job.number), len(job.wanted)
        return Group(self.source.handle, task, size, job.number, self.seed, self.journal, self.paid)
