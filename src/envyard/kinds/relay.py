"""Turns a rollout that calls a model into an episode that is stepped."""

import asyncio
from abc import abstractmethod
from contextlib import suppress
from typing import Any, NamedTuple

from envyard.core.environment import ExternalEpisode
from envyard.core.errors import InfraError
from envyard.core.messages import text_of, with_parsed_arguments
from envyard.core.plain import digest, plain
from envyard.core.rng import RngState, await_within
from envyard.core.types import Message, Reply, Step, Task
from envyard.policies.apis.base import parts_of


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
        self._shown: list[Message] = []
        self._threads: list[tuple[list[Message], list[str]]] = []  # each as far as a reply, with its gists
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
        thread = [*self._shown, reply.message]
        self._threads.append((thread, list(map(_gist, thread))))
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
        self._over = True
        while self._open:  # nobody may be left waiting
            self._answer(None)
            self._open = None if self._questions.empty() else self._questions.get_nowait()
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
        shown, history = self._as_first_written(self._open.messages), self._history
        tools = None if self._open.tools == self._tools else self._open.tools or []
        self._shown, self._tools = shown, self._open.tools
        if shown[: len(history)] == history:
            step = Step(shown[len(history) :], tools=tools)
        else:  # the conversation was rewritten, or is another
            step = Step(since_last_reply(shown), context=shown, tools=tools)
        history += step.messages
        return step

    def _as_first_written(self, messages: list[Message]) -> list[Message]:
        """With the longest earlier conversation that they only repeat, as it was: with its reasoning, say."""
        gists, same = list(map(_gist, messages)), list[Message]()
        for thread, known in self._threads:
            if len(thread) > len(same) and gists[: len(known)] == known:
                same = thread
        self._threads = [each for each in self._threads if each[0] is not same]
        said = {_gist(message): message for message in self._history if message["role"] == "assistant"}
        return same + [said.get(gist, m) for gist, m in zip(gists, messages, strict=True)][len(same) :]


def check_request(messages: list[Message], tools: list[dict[str, Any]]) -> None:
    """Raises for what no model could be shown, so that the asker hears of it and the episode goes on."""
    for message in messages:
        if message["role"] not in ("system", "developer", "user", "assistant", "tool"):
            raise ValueError(f"there is no role {message['role']!r}")
        _gist(message)
    if not messages or not all(isinstance(tool["function"]["name"], str) for tool in tools):
        raise ValueError("there must be a message, and each tool must have a name")


def tidy(message: Any) -> Message:
    """A message in the OpenAI shape, less the fields that are null."""
    return {"content": ""} | {key: value for key, value in plain(message).items() if value is not None}


def since_last_reply(messages: list[Message]) -> list[Message]:
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[replies[-1] + 1 :] if replies else messages


def _gist(message: Message) -> str:
    """What survives the trip through an agent's own types."""
    calls = with_parsed_arguments(message).get("tool_calls") or ()
    images = [part for part in parts_of(message) if part["type"] == "image_url"]
    gists = [(call.get("id"), call["function"]["name"], call["function"].get("arguments")) for call in calls]
    return digest(message["role"], text_of(message).strip(), gists, images)
