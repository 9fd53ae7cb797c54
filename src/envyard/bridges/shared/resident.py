"""Opening an environment for a server or a trainer, which sees one episode at a time.

Trainers call from any thread or loop, and never say when they are done. So `handle_of` opens each
environment on first use, in the background loop, and keeps it for the whole process until that exits.
"""

import asyncio
import atexit
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from envyard.core.errors import UsageError
from envyard.core.plain import dumps
from envyard.core.text import pass_on
from envyard.rollout.blocking import wait_for
from envyard.rollout.opening import open_environment
from envyard.rollout.settings import EnvSpec
from envyard.workers.handle import Handle


@asynccontextmanager
async def open_singly(spec: EnvSpec, preload: str | None = None) -> AsyncIterator[Handle]:
    """Refuses group rewards. There is no run folder, so what the environment prints goes to stderr."""
    async with open_environment(spec, preload, pass_on) as handle:
        for name, about in (handle.description.members or {spec.env_id: handle.description}).items():
            if about.has_group_rewards:
                raise UsageError(
                    f"{name} has group rewards, which one episode cannot earn. "
                    "Use `envyard eval` or `envyard train`."
                )
        yield handle


class _Opened:
    def __init__(self) -> None:
        self.stack = AsyncExitStack()
        self.handles: dict[bytes, Handle] = {}
        self.lock = asyncio.Lock()


_by_process: defaultdict[int, _Opened] = defaultdict(_Opened)  # a fork does not inherit the workers


@atexit.register
def close_all() -> None:
    if opened := _by_process.pop(os.getpid(), None):
        wait_for(opened.stack.aclose())


async def handle_of(stored: EnvSpec) -> Handle:
    """For a ticket's environment. No split is loaded: a task holds all that its episode needs."""
    opened, key = _by_process[os.getpid()], dumps(stored)
    if key not in opened.handles:
        async with opened.lock:
            if key not in opened.handles:
                opened.handles[key] = await opened.stack.enter_async_context(open_singly(_found(stored)))
    return opened.handles[key]


def _found(stored: EnvSpec) -> EnvSpec:
    try:
        return stored.found_again()
    except UsageError as error:
        if stored.env_path and not os.path.exists(stored.env_path):
            error.args = (f"The dataset's module, {stored.env_path}, is not on this machine. {error}",)
        raise
