"""The runtime's end of the handle: an environment's tasks and episodes, wherever they run."""

from collections.abc import Callable, Coroutine
from itertools import count
from typing import Any, Concatenate, ParamSpec, cast

import msgspec

from envyard.core.description import Description
from envyard.core.types import EnvError, Failure, Message, Reply, Rollout, Score, Step, T, Task, Transcript
from envyard.workers.calls import Backend, Call, Displaced, Revoked
from envyard.workers.host import Diverged, Host, pack, signature, unpack

P = ParamSpec("P")

_keys = count(1)


async def _anywhere(backend: Backend, call: Call) -> Any:
    """Make a call that needs no particular worker, again if need be, and read its result."""
    while True:
        try:
            return unpack(await backend.run(call), signature(call.op)[1])
        except Displaced as lost:
            # Alone, a suspect either succeeds or is proved guilty.
            call.worker, call.alone = None, call.alone or lost.suspect


class Handle:
    """An open environment, as the runtime sees it. Each method calls the `Host` method of the same name.

    They raise `EnvError` if the environment fails. A `part` is a key of `description.parts`.
    """

    def __init__(self, backend: Backend, description: Description) -> None:
        self.backend = backend
        self.description = description

    @classmethod
    async def open(cls, backend: Backend) -> "Handle":
        return cls(backend, await _anywhere(backend, Call("describe", pack(()))))

    async def _call(
        self, method: Callable[Concatenate[Host, P], Coroutine[Any, Any, T]], /, *args: P.args, **_: P.kwargs
    ) -> T:
        return cast(T, await _anywhere(self.backend, Call(method.__name__, pack(args))))

    async def size(self, split: str, part: str | None = None) -> int | None:
        return await self._call(Host.size, split, part)

    async def task(
        self, split: str, index: int, difficulty: int | None = None, part: str | None = None
    ) -> Task:
        return await self._call(Host.task, split, index, difficulty, part)

    async def fingerprint(self, split: str, count: int) -> str | None:
        return await self._call(Host.fingerprint, split, count)

    async def score_group(
        self, task: Task, transcripts: list[Transcript], scores: list[Score]
    ) -> list[Score]:
        return await self._call(Host.score_group, task, transcripts, scores)

    async def summarize(self, groups: list[list[Rollout]]) -> dict[str, float | None]:
        return await self._call(Host.summarize, groups)

    def episode(self, task: Task) -> "EpisodeHandle":
        stateless = self.description.single_turn and not self.description.isolated
        return (SingleTurnHandle if stateless else EpisodeHandle)(self, task)


class EpisodeHandle:
    """One episode, held by a worker. If that worker dies or blocks, the episode is replayed in another."""

    def __init__(self, handle: Handle, task: Task) -> None:
        self.task = task
        self._backend = handle.backend
        self._about = handle.description
        self._key = 0
        self._home: Call | None = None  # the call that put the episode where it is
        self._replies: list[Reply] = []
        self._seen: list[Step] = []
        self._replay_cost = 0.0
        self._may_move = self._about.deterministic and not self._about.isolated

    async def reset(self) -> Step:
        self._key = next(_keys)
        self._home = Call(
            "reset",
            pack((self._key, self.task)),
            opens=True,
            spread=not self._about.deterministic,  # it cannot be rebuilt, so keep it from neighbours
            alone=self._about.isolated,
        )
        step: Step = await _anywhere(self._backend, self._home)
        self._replay_cost += self._home.busy
        self._seen.append(step)
        return step

    async def step(self, reply: Reply) -> Step:
        step: Step = await self._call("step", reply)
        self._replies.append(reply)
        self._seen.append(step)
        return step

    async def oracle(self) -> Message:
        return cast(Message, await self._call("oracle"))

    async def score(self, stop_condition: str | None = None) -> Score:
        return cast(Score, await self._call("score", stop_condition))

    def close(self) -> None:
        home, self._home = self._home, None
        self._release(home, self._key)

    def _release(self, home: Call | None, key: int) -> None:
        if home and home.worker:
            self._backend.release(home.worker, Call("close", pack((key,)), home.worker))

    async def _call(self, op: str, *arguments: Any) -> Any:
        assert self._home is not None, "reset comes first"
        cost = self._replay_cost if self._may_move else None
        call = Call(op, pack((self._key, *arguments)), self._home.worker, replay_cost=cost)
        try:
            result = unpack(await self._backend.run(call), signature(op)[1])
        except Displaced as lost:
            if not self._about.deterministic:
                why = f"{lost} The environment is not deterministic, so this episode was not replayed."
                raise EnvError(Failure("WorkerLost", why)) from None
            return await self._move(op, arguments, alone=lost.suspect)
        except Revoked:
            try:
                return await self._move(op, arguments, alone=False)
            except EnvError as error:
                if not error.failure.is_a(Diverged):
                    raise
            self._may_move = False  # the original is still there: wait for it
            return await self._call(op, *arguments)
        self._replay_cost += call.busy
        return result

    async def _move(self, op: str, arguments: tuple[Any, ...], alone: bool) -> Any:
        key = next(_keys)
        payload = pack((key, self.task, self._replies, self._seen, op, list(arguments)))
        call = Call("rebuild", payload, stands_for=op, opens=True, alone=alone or self._about.isolated)
        try:
            result = await _anywhere(self._backend, call)
        except BaseException:
            self._release(call, key)
            raise
        self.close()
        self._key, self._home, self._replay_cost = key, call, call.busy
        return msgspec.convert(result, signature(op)[1])


class SingleTurnHandle(EpisodeHandle):
    """Belongs to no worker: its step, score and close are one call to any that is free."""

    _score: Score

    async def reset(self) -> Step:
        return Step(self.task.prompt, prefill=self._about.prefill)

    async def step(self, reply: Reply) -> Step:
        step, self._score = await _anywhere(self._backend, Call("play_once", pack((self.task, reply))))
        return cast(Step, step)

    async def oracle(self) -> Message:
        return cast(Message, await _anywhere(self._backend, Call("oracle_once", pack((self.task,)))))

    async def score(self, stop_condition: str | None = None) -> Score:
        return self._score
