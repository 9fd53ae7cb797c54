"""The runtime's end of the handle: an environment's tasks and episodes, wherever they run."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, Concatenate, NamedTuple, Protocol, cast

from envyard.core.description import Description
from envyard.core.types import EnvError, Rollout, Score, Task, Transcript
from envyard.util.calling import T
from envyard.util.messages import Message
from envyard.workers.calls import Backend, Call, Lost, P, call_anywhere, call_once
from envyard.workers.episodes import EpisodeHandle, OpenModule, SingleTurnHandle
from envyard.workers.helpers import HelperLog, Helpers
from envyard.workers.host import BLOCK_SECONDS, Host

_LARGEST_BLOCK, _BLOCK_PATIENCE = 64, 2.0  # tasks, and seconds


class _Block(NamedTuple):
    kind: tuple[str, int | None, str | None]  # a split, a difficulty and a part
    indices: range
    tasks: "asyncio.Task[list[Task]]"


class Handle(Protocol):
    """An open environment: a module, a mix of them, or a list of either's tasks.

    Its calls raise `EnvError` if the environment fails. A `part` is a key of `description.parts`.
    """

    description: Description

    @property
    def modules(self) -> Mapping[str, "ModuleHandle"]:
        """The modules by their labels in the mix file, or the one module under ""."""

    def owner(self, task: Task) -> "ModuleHandle":
        """Find the module that plays and scores this task."""

    async def size(self, split: str, part: str | None = None) -> int | None: ...

    async def task(
        self, split: str, index: int, difficulty: int | None = None, part: str | None = None
    ) -> Task: ...

    async def fingerprint(self, split: str, count: int) -> str | None: ...

    async def summarize(self, groups: list[list[Rollout]]) -> dict[str, float | None]: ...


class ModuleHandle(OpenModule):
    """The handle of one module. Each coroutine calls the `Host` method of the same name."""

    read_ahead = 0  # tasks below this index will be asked for in order, and so may be fetched in blocks
    _block: _Block | None = None
    _block_size = 1

    @classmethod
    async def open(cls, backend: Backend, helpers: Helpers | None = None) -> "ModuleHandle":
        description = await call_anywhere(backend, Call.of(Host.describe))
        return cls(backend, description, helpers or Helpers())

    @property
    def modules(self) -> Mapping[str, "ModuleHandle"]:
        return {"": self}

    def owner(self, task: Task) -> "ModuleHandle":
        return self

    async def _call(
        self,
        method: Callable[Concatenate[Host, P], Coroutine[Any, Any, T]],
        /,
        *args: P.args,
        **named: P.kwargs,
    ) -> T:
        return cast(T, await call_anywhere(self.backend, Call.of(method, *args, **named)))

    async def size(self, split: str, part: str | None = None) -> int | None:
        return await self._call(Host.size, split, part)

    async def task(
        self, split: str, index: int, difficulty: int | None = None, part: str | None = None
    ) -> Task:
        block, kind = self._block, (split, difficulty, part)
        if not (block and block.kind == kind and index in block.indices):
            stop = 0 if part else min(self.read_ahead, index + self._block_size)
            block = self._block = self._start_block(kind, range(index, stop)) if stop > index + 1 else None
        if block and index - block.indices.start < len(made := await block.tasks):
            return made[index - block.indices.start]
        call = Call.of(Host.task, split, index, difficulty, part)
        task: Task = await call_anywhere(self.backend, call)
        self._fit_blocks(call.busy)
        return task

    def _start_block(self, kind: tuple[str, int | None, str | None], indices: range) -> _Block:
        async def fetch() -> list[Task]:
            """Give up on a block that is late or lost. Its tasks are then asked for, and blamed, singly."""
            call = Call.of(Host.tasks, kind[0], indices.start, indices.stop, kind[1])
            with suppress(Lost, EnvError, TimeoutError):
                async with asyncio.timeout(_BLOCK_PATIENCE):
                    made: list[Task] = await call_once(self.backend, call, None)
                self._fit_blocks(call.busy / max(1, len(made)))
                return made
            self.read_ahead = 0
            return []

        return _Block(kind, indices, asyncio.create_task(fetch()))

    def _fit_blocks(self, seconds_each: float) -> None:
        self._block_size = min(_LARGEST_BLOCK, int(BLOCK_SECONDS / (seconds_each or BLOCK_SECONDS)))

    async def fingerprint(self, split: str, count: int) -> str | None:
        return await self._call(Host.fingerprint, split, count)

    async def cheat_names(self, task: Task) -> list[str]:
        return await self._call(Host.cheat_names, task)

    async def cheat(self, task: Task, number: int, messages: list[Message]) -> list[Message]:
        return await self._call(Host.cheat, task, number, messages)

    async def undeclared(self, imported: list[str], declared: list[str]) -> list[str]:
        return await self._call(Host.undeclared, imported, declared)

    async def score_group(
        self, task: Task, transcripts: list[Transcript], scores: list[Score], log: HelperLog
    ) -> list[Score]:
        call = Call.of(Host.score_group, task, transcripts, scores)
        return cast(list[Score], await call_anywhere(self.backend, call, log))

    async def summarize(self, groups: list[list[Rollout]]) -> dict[str, float | None]:
        return await self._call(Host.summarize, groups)

    def episode(self, task: Task) -> EpisodeHandle:
        stateless = self.description.single_turn and not self.description.isolated
        return (SingleTurnHandle if stateless else EpisodeHandle)(self, task)


def check_roles(handle: Handle) -> None:
    """Refuse a helper model whose key is missing, before any reply is paid for."""
    for module in handle.modules.values():
        module.helpers.check(module.description.roles)
