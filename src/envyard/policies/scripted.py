"""Policies that are not models."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from envyard.core.calling import settle
from envyard.core.errors import InfraError, UsageError
from envyard.core.messages import as_assistant, count_turns
from envyard.core.plain import dumps
from envyard.core.types import Message, Reply, Rollout
from envyard.policies.base import ContextOverflow, Policy, Request


class OraclePolicy(Policy):
    async def act(self, request: Request) -> Reply:
        if request.oracle is None:
            raise UsageError("The oracle cannot play through an eval_runner. Call game.oracle() in it.")
        return Reply(await request.oracle())


class FunctionPolicy(Policy):
    """A user's function, sync or async, from messages to text or an assistant message."""

    def __init__(self, func: Callable[[list[Message]], Any]) -> None:
        super().__init__()
        self._func = func

    async def act(self, request: Request) -> Reply:
        said = await settle(self._func(deepcopy(request.messages)))
        return Reply(as_assistant(said, count_turns(request.messages)))


class ReplayDiverged(InfraError):
    """The episode did not go as it did in the recording."""


class ReplayPolicy(Policy):
    """Says again what the model said in a saved rollout. Serves one episode."""

    def __init__(self, saved: Rollout) -> None:
        super().__init__()
        self._saved = saved
        self._history = saved.prompt + saved.completion
        self._spoke_at = [
            len(saved.prompt) + i
            for i, message in enumerate(saved.completion)
            if message["role"] == "assistant"
        ]
        self._turn = 0

    async def act(self, request: Request) -> Reply:
        if self._turn == len(self._saved.turns) and self._saved.stop_condition == "context_overflow":
            raise ContextOverflow
        if len(self._spoke_at) != len(self._saved.turns) or self._turn == len(self._spoke_at):
            raise ReplayDiverged("The episode has other turns than the recording.")
        position, turn = self._spoke_at[self._turn], self._saved.turns[self._turn]
        if dumps(request.messages[-1]) != dumps(self._history[position - 1]):
            raise ReplayDiverged(f"The observation before turn {self._turn + 1} is not the recorded one.")
        self._turn += 1
        return Reply(self._history[position], turn.finish_reason, turn.usage)
