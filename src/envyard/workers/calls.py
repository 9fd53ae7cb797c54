"""A call from the handle to a host, the ways it can fail, and what carries it."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(slots=True, eq=False)
class Call:
    op: str
    payload: bytes
    worker: Any = None  # where its episode lives; else, once sent, where it went
    stands_for: str | None = None  # the op whose cost it has, if not its own
    opens: bool = False  # it leaves an episode in the worker, until `release`
    replay_cost: float | None = None  # seconds to rebuild its episode elsewhere, if that is allowed
    spread: bool = False  # it would rather not share a worker
    alone: bool = False  # it must have a new process
    busy: float = 0.0  # seconds for which it held the worker
    losses: int = 0  # the nodes of a cluster that were lost while they had it


class Displaced(Exception):
    """The call's worker died through no known fault of its own. It is a `suspect` if none was blamed."""

    def __init__(self, reason: str, suspect: bool) -> None:
        super().__init__(reason)
        self.suspect = suspect


class Revoked(Exception):
    """The call was stuck behind a slow one and has been withdrawn unrun. Its episode is intact."""


class Backend(Protocol):
    """A place where episodes run."""

    async def start(self) -> None:
        """Raises `UsageError` if the module does not load."""

    def run(self, call: Call) -> Awaitable[bytes]: ...

    def release(self, worker: Any, farewell: Call) -> None:
        """End an episode with this last call, without waiting for it."""

    async def close(self) -> None: ...
