"""Turns a rollout that calls a model into an episode that is stepped."""

import asyncio
from abc import abstractmethod
from contextlib import suppress
from typing import Any, NamedTuple

from envyard.core.environment import ExternalEpisode
from envyard.core.errors import InfraError
from envyard.core.messages import text_of
from envyard.core.plain import plain
from envyard.core.rng import RngState, await_within
from envyard.core.types import Message, Reply, Step, Task


class _Question(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    answer: "asyncio.Future[Reply | None]"


class Relay(ExternalEpisode):
    """`play` runs in the background. Each time it waits in `ask`, the episode makes a step of its prompt."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._questions: asyncio.Queue[_Question | None] = asyncio.Queue()
        self._playing: asyncio.Task[Step] | None = None
        self._open: _Question | None = None
        self._history: list[Message] = []
        self._tools: list[dict[str, Any]] | None = None
        self._over = False

    @abstractmethod
    async def play(self) -> Step:
        """Run the other runtime's whole rollout, and give its last step."""

    async def ask(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> Reply | None:
        """The model's reply, or None if it has no more turns."""
        if self._over:
            return None
        answer: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        self._questions.put_nowait(_Question([tidy(m) for m in messages], plain(tools) or None, answer))
        return await answer

    async def reset(self) -> Step:
        async def seeded() -> Step:
            return await await_within(RngState(self.task.seed, lasting=True), self.play())

        self._playing = asyncio.create_task(seeded())
        self._playing.add_done_callback(lambda _: self._questions.put_nowait(None))
        return await self._next()

    async def take(self, reply: Reply) -> Step:
        self._history.append(reply.message)
        self._answer(reply)
        return await self._next()

    async def wind_up(self) -> None:
        """Let the rollout end as it stands, if it has not ended."""
        self._over = True
        while self._open:
            self._answer(None)
            self._open = await self._questions.get()
        assert self._playing is not None
        await self._playing

    async def close(self) -> None:
        if self._playing and self._playing.cancel():
            with suppress(asyncio.CancelledError):
                await self._playing

    def _answer(self, reply: Reply | None) -> None:
        if self._open and not self._open.answer.done():  # else the rollout's own deadline has passed
            self._open.answer.set_result(reply)

    async def _next(self) -> Step:
        assert self._playing is not None
        self._open = await self._questions.get()
        if self._open is None:
            if self._playing.cancelled():
                raise InfraError("The rollout was cancelled.")
            return self._playing.result()
        shown, history = self._open.messages, self._history
        tools, self._tools = (
            None if self._open.tools == self._tools else self._open.tools or [],
            self._open.tools,
        )
        if list(map(_gist, shown[: len(history)])) == list(map(_gist, history)):
            step = Step(shown[len(history) :], tools=tools)
        else:  # the environment has rewritten the conversation
            step = Step(since_last_reply(shown), context=shown, tools=tools)
        history += step.messages
        return step


def tidy(message: Any) -> Message:
    """A message in the OpenAI shape, less the fields that are null."""
    return {"content": ""} | {key: value for key, value in plain(message).items() if value is not None}


def since_last_reply(messages: list[Message]) -> list[Message]:
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[replies[-1] + 1 :] if replies else messages


def _gist(message: Message) -> tuple[Any, ...]:
    """What survives the trip through Verifiers' types."""
    calls = [call.get("id") for call in message.get("tool_calls") or ()]
    return message["role"], text_of(message).strip(), calls
