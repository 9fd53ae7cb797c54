"""Keeps a number of rollouts in flight. Each is handed on as it ends: none waits for another."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from envyard.core.plain import derive_seed
from envyard.core.types import EnvError, Rollout, T, Task, never_played, stop_on_bad_input
from envyard.policies.base import Policy
from envyard.policies.budget import OutOfBudget
from envyard.policies.scripted import ReplayDiverged, ReplayPolicy
from envyard.rollout.loop import Play, score_group
from envyard.runs.summary import Summary, Tally
from envyard.workers.mixed import AnyHandle


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first to raise ends the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@dataclass(slots=True)
class Group:
    """The rollouts wanted of one task. Those in `regrade` have been played, and need only a score."""

    index: int
    wanted: Sequence[int]
    regrade: dict[int, Rollout] = field(default_factory=dict)
    task: Task | None = None
    plays: dict[int, Play] = field(default_factory=dict)  # held back only for group rewards
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class Scheduler:
    handle: AnyHandle
    policy: Policy
    fetch: Callable[[int], Awaitable[Task]]
    seed: int | None
    take: Callable[[list[Rollout]], None]

    async def run(self, groups: Iterable[Group], concurrency: int) -> None:
        """Raises `UsageError` if the run cannot go on; what has been taken by then stands."""
        jobs = ((group, index) for group in groups for index in group.wanted)
        for stop in filter(None, await together(self._player(jobs) for _ in range(concurrency))):
            raise stop

    async def _player(self, jobs: Iterator[tuple[Group, int]]) -> OutOfBudget | None:
        try:
            for group, index in jobs:
                rollouts = await self._roll_out(group, index)
                if rollouts:
                    self.take(rollouts)
                for rollout in rollouts:
                    stop_on_bad_input(rollout.error)
        except OutOfBudget as stop:  # the replies that the others wait for are paid for: let them land
            return stop
        return None

    async def _roll_out(self, group: Group, index: int) -> list[Rollout]:
        try:
            async with group.lock:
                task = group.task = group.task or await self.fetch(group.index)
        except EnvError as error:
            return [never_played(group.index, index, error.failure)]
        play = await self._play(task, group, index)
        if not self.handle.description.has_group_rewards:
            return [play.record(group.index, index)]
        group.plays[index] = play
        if len(group.plays) < len(group.wanted):
            return []
        await score_group(self.handle.serving(task), [group.plays[i] for i in group.wanted])
        return [group.plays[i].record(group.index, i) for i in group.wanted]

    async def _play(self, task: Task, group: Group, index: int) -> Play:
        handle = self.handle.serving(task)
        about = handle.description
        if (saved := group.regrade.get(index)) and (about.single_turn or about.deterministic):
            play = Play(handle, task)
            await play.run(ReplayPolicy(saved))
            if not (play.error and play.error.error == ReplayDiverged.__name__):
                return play
        play = Play(handle, task)
        await play.run(self.policy, None if self.seed is None else derive_seed(self.seed, group.index, index))
        return play


async def summarize(tally: Tally, handle: AnyHandle) -> Summary:
    """The tally's summary, with the environment's own figures."""
    summary = tally.summary()
    if tally.groups:
        try:
            summary.figures.update(await handle.summarize(tally.groups))
        except EnvError as error:
            logging.getLogger("envyard").warning("The environment's own figures are missing: %s", error)
    return summary
