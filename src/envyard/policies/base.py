"""What a policy is."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from envyard.core.errors import InfraError
from envyard.core.text import log
from envyard.core.types import Message, Reply

TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")  # names of one setting


@dataclass(slots=True)
class Request:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    prefill: str | None = None
    seed: int | None = None
    oracle: Callable[[], Awaitable[Message]] | None = None  # asks the episode's reference player
    is_window: bool = False  # the messages stand in for the whole history


class ContextOverflow(InfraError):
    """The messages do not fit in the model's context. After the first turn, that ends the episode."""

    stop_condition = "context_overflow"


class OutOfTurns(ContextOverflow):
    """Whoever serves the model allows it no more turns."""

    stop_condition = "max_turns"


class Policy(ABC):
    """Messages and tools in, one assistant message out.

    `act` raises `UsageError` if no request can succeed, and anything else if just this one failed.
    """

    one_at_a_time = False

    def __init__(self) -> None:
        self._said: set[str] = set()

    async def start(self) -> None:
        """Do the slow part of getting ready."""
        return

    @abstractmethod
    async def act(self, request: Request) -> Reply: ...

    async def close(self) -> None:
        """Free connections. The policy may be used again afterwards."""
        return

    def say_once(self, text: str, topic: str | None = None) -> None:
        """Tell the user of something that the policy has had to work around."""
        if (topic or text) not in self._said:
            self._said.add(topic or text)
            log.warning("%s", text)
