"""Probing an environment with scripted replies, and the findings that probes prove."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from envyard.core.errors import InfraError
from envyard.core.messages import as_assistant, is_reply
from envyard.core.types import Message, Reply, Rollout, Task
from envyard.policies.base import Policy, Request
from envyard.policies.scripted import OraclePolicy
from envyard.rollout.blocking import together
from envyard.rollout.group import Group
from envyard.workers.handle import Handle

Severity = Literal["error", "warning"]


class Finding(Struct, frozen=True):
    """`task` and `replies` are the proof, and `mend` says what to do. Only an error fails the check."""

    check: str
    severity: Severity
    detail: str
    mend: str
    task: Task | None = None
    replies: list[Message] = []


JUNK = "zxq vrblk"
MOST_TURNS = 4000  # GymEnv's default of 1,000 steps, with its retries, fits

Script = Sequence[str | Message]
"""Replies in order. The last is repeated until the episode ends."""


class NeverEnds(InfraError):
    pass


class _Scripted(Policy):
    def __init__(self, script: Script | None) -> None:
        super().__init__()
        self._script, self._turn = script, -1

    async def act(self, request: Request) -> Reply:
        self._turn += 1
        if self._turn == MOST_TURNS:
            raise NeverEnds(f"The episode was still going after {MOST_TURNS:,} turns.")
        if self._script is None:
            return await OraclePolicy().act(request)
        return Reply(as_assistant(self._script[min(self._turn, len(self._script) - 1)], self._turn))


@dataclass
class Probe:
    task: Task
    rollout: Rollout
    passed: bool | None

    @property
    def replies(self) -> list[Message]:
        return [message for message in self.rollout.completion if is_reply(message)]

    @property
    def fault(self) -> str | None:
        """What went wrong, if the episode raised, hung or crashed."""
        error = self.rollout.error
        return str(error) if error else self.rollout.notes.get("forfeit")

    @property
    def reward(self) -> float:
        assert self.rollout.reward is not None
        return self.rollout.reward


class Prober:
    def __init__(self, handle: Handle, places: asyncio.Semaphore) -> None:
        self.handle = handle
        self.hung = False  # once true, more trials would only cost more time-outs
        self._places = places

    async def play(self, task: Task, script: Script | None) -> Probe:
        """A script of None is the oracle. Group rewards are earned beside one rollout of junk."""
        about = self.handle.description.of(task.tags)
        policies = [_Scripted(each) for each in ([script, [JUNK]] if about.has_group_rewards else [script])]
        rollout, *_ = await Group(self.handle, task, len(policies), slot=lambda: self._places).play_all(
            policies
        )
        probe = Probe(task, rollout, about.passes(rollout, None))
        self.hung |= (probe.fault or "").startswith(("StepTimeout", "MemoryLimit", NeverEnds.__name__))
        return probe

    async def play_all(self, games: Sequence[tuple[Task, Script | None]]) -> list[Probe]:
        """One goes first, so that a reply which hangs the environment costs one time-out."""
        probes = [] if self.hung else [await self.play(*game) for game in games[:1]]
        return probes + ([] if self.hung else await together(self.play(*game) for game in games[1:]))
