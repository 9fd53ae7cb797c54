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

    def __init__(self, saved: Rollout, any_opening: bool = False) -> None:
        super().__init__()
        self._saved, self._any_opening = saved, any_opening
        self._replies: list[Message] = []
        self._shown = [list(saved.prompt)]  # before each reply
        for message in saved.completion:
            if message["role"] == "assistant":
                self._replies.append(message)
                self._shown.append([])
            else:
                self._shown[-1].append(message)
        self._turn = 0

    async def act(self, request: Request) -> Reply:
        number, turns = self._turn, self._saved.turns
        if number == len(turns) and self._saved.stop_condition == "context_overflow":
            raise ContextOverflow
        if len(self._replies) != len(turns) or number == len(turns):
            raise ReplayDiverged("The episode has other turns than the recording.")
        shown = self._shown[number][-len(request.messages) :]
        must_match = shown and (number or not self._any_opening)
        if must_match and dumps(request.messages[-len(shown) :]) != dumps(shown):
            raise ReplayDiverged(f"The observation before turn {number + 1} is not the recorded one.")
        self._turn += 1
        return Reply(self._replies[number], turns[number].finish_reason, turns[number].usage)
