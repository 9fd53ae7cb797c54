"""Turns a rollout that calls a model into an episode that is stepped."""

import asyncio
import re
from abc import abstractmethod
from contextlib import suppress
from typing import Any, NamedTuple

from envyard.core.environment import ExternalEpisode
from envyard.core.types import Constraints, Reply, Step, Task
from envyard.policies.apis.base import Asked, parts_of
from envyard.util.errors import InfraError
from envyard.util.messages import Message, text_of, with_parsed_arguments
from envyard.util.plain import digest, plain
from envyard.util.rng import RngState, await_within

# A line of a system prompt that tells one request from another, and the model nothing.
_NONCE = re.compile(
    r"^[^\w\n]*(x-[\w-]+|nonce|(request|trace)[-_ ]?id)\s*[:=].*", re.IGNORECASE | re.MULTILINE
)


class ModelRequest(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    constraints: Constraints
    is_side_call: bool
    answer: "asyncio.Future[Reply | None]"


class _Thread(NamedTuple):
    """A conversation as far as a reply: as the model saw it, and the gists of the agent's own copy."""

    messages: list[Message]
    gists: list[str]

    def is_extended_by(self, messages: list[Message], gists: list[str]) -> int:
        """2 if it surely is, and 1 if the agent has tidied the calls of the last reply."""
        last = len(self.gists) - 1
        if len(gists) <= last or gists[:last] != self.gists[:last]:
            return 0
        if gists[last] == self.gists[last]:
            return 2
        return int(_call_ids(messages[last]) == _call_ids(self.messages[last]) != [])


class RelayEpisode(ExternalEpisode):
    """`play` runs in the background. Each time it waits in `ask`, the episode makes a step of its prompt."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._questions: asyncio.Queue[ModelRequest | None] = asyncio.Queue()
        self._playing: asyncio.Task[Step] | None = None
        self._open: ModelRequest | None = None
        self._history: list[Message] = []
        self._asked = _Thread([], [])
        self._threads: list[_Thread] = []
        self._tools: list[dict[str, Any]] | None = None
        self._over = False

    @abstractmethod
    async def play(self) -> Step:
        """Run the other runtime's whole rollout, and give its last step."""

    def is_side_call(self, model: str, asked: Asked) -> bool:
        """Whether a request is no part of the work, like one for a title. It is called in another thread."""
        return False

    async def ask(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        constraints: Constraints | None = None,
        is_side_call: bool = False,
    ) -> Reply | None:
        """The model's reply, or None if its context is full or it has no more turns."""
        if self._over:
            return None
        answer: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        shown = [tidy(message) for message in messages]
        self._questions.put_nowait(
            ModelRequest(shown, plain(tools) or None, constraints or {}, is_side_call, answer)
        )
        return await answer

    async def reset(self) -> Step:
        async def seeded() -> Step:
            return await await_within(RngState(self.task.seed, lasting=True), self.play())

        self._playing = asyncio.create_task(seeded())
        self._playing.add_done_callback(lambda _: self._questions.put_nowait(None))
        return await self._next()

    async def take(self, reply: Reply) -> Step:
        self._history.append(reply.message)
        shown, gists = self._asked
        self._threads = [each for each in self._threads if each.messages != shown[: len(each.messages)]]
        self._threads.append(_Thread([*shown, reply.message], [*gists, _gist(reply.message)]))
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

    async def _next_question(self) -> ModelRequest | None:
        """Wait for the next model request. Gives None once the rollout ends, and cancels any left."""
        assert self._playing is not None
        while (question := await self._questions.get()) and self._playing.done():
            question.answer.cancel()
        return question

    async def _next(self) -> Step:
        assert self._playing is not None
        self._open = await self._next_question()
        if self._open is None:
            if self._playing.cancelled():
                raise InfraError("The rollout was cancelled.")
            return self._playing.result()
        self._asked = self._as_first_written(self._open.messages)
        shown, history, constraints = self._asked.messages, self._history, self._open.constraints or None
        tools = None if self._open.tools == self._tools else self._open.tools or []
        self._tools = self._open.tools
        if shown[: len(history)] == history:
            step = Step(shown[len(history) :], tools=tools, constraints=constraints)
        else:  # the conversation was rewritten, or is another
            step = Step(since_last_reply(shown), context=shown, tools=tools, constraints=constraints)
        history += step.messages
        return step

    def _as_first_written(self, messages: list[Message]) -> _Thread:
        """Restore the longest earlier conversation that the messages repeat, with its reasoning."""
        gists = list(map(_gist, messages))
        ranked = [(each.is_extended_by(messages, gists), each.messages) for each in self._threads]
        fitting = [(len(thread), sure, thread) for sure, thread in ranked if sure]
        same = max(fitting, key=lambda each: each[:2])[2] if fitting else []
        said = {_gist(message): message for message in self._history if message["role"] == "assistant"}
        rest = [said.get(gist, m) for gist, m in zip(gists, messages, strict=True)][len(same) :]
        return _Thread(same + rest, gists)


def check_request(messages: list[Message], tools: list[dict[str, Any]], constraints: Constraints) -> None:
    """Raises for what no model could be shown, so that the asker hears of it and the episode goes on."""
    for message in messages:
        if message["role"] not in ("system", "developer", "user", "assistant", "tool"):
            raise ValueError(f"there is no role {message['role']!r}")
        _gist(message)
    if not messages or not all(isinstance(tool["function"]["name"], str) for tool in tools):
        raise ValueError("there must be a message, and each tool must have a name")
    names, choice = [tool["function"]["name"] for tool in tools], constraints.get("tool_choice")
    if choice and (not names or (isinstance(choice, dict) and choice["function"]["name"] not in names)):
        raise ValueError("tool_choice asks for a tool that the model cannot be offered")


def tidy(message: Any) -> Message:
    """A message in the OpenAI shape, less the fields that are null."""
    return {"content": ""} | {key: value for key, value in plain(message).items() if value is not None}


def since_last_reply(messages: list[Message]) -> list[Message]:
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[replies[-1] + 1 :] if replies else messages


def _gist(message: Message) -> str:
    """What survives the trip through an agent's own types."""
    calls = with_parsed_arguments(message).get("tool_calls") or ()
    media = [part[part["type"]] for part in parts_of(message) if part["type"] in ("image_url", "file")]
    gists = [(call.get("id"), call["function"]["name"], call["function"].get("arguments")) for call in calls]
    text = _NONCE.sub("", text_of(message)) if message["role"] == "system" else text_of(message)
    return digest(message["role"], text.strip(), gists, media)


def _call_ids(message: Message) -> list[str]:
    return [call.get("id") for call in message.get("tool_calls") or ()]
