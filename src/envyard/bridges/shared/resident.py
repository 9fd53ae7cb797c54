"""Environments that stay open inside a trainer's process, in the background loop.

Trainers call from any thread or loop, and never say when they are done. So each environment is opened on
first use, shared by the whole process, and closed at exit.
"""

import asyncio
import atexit
import os
from collections import defaultdict
from contextlib import AsyncExitStack

from envyard.bridges.shared.singly import open_singly
from envyard.bridges.shared.tickets import Origin, Ticket
from envyard.core.plain import dumps
from envyard.rollout.blocking import wait_for
from envyard.workers.handle import Handle
from envyard.workers.mixed import AnyHandle


class _Home:
    def __init__(self) -> None:
        self.stack = AsyncExitStack()
        self.handles: dict[bytes, AnyHandle] = {}
        self.opening = asyncio.Lock()


_homes: defaultdict[int, _Home] = defaultdict(_Home)  # by process, since a fork does not inherit the workers


@atexit.register
def close_all() -> None:
    if home := _homes.pop(os.getpid(), None):
        wait_for(home.stack.aclose())


async def handle_of(origin: Origin) -> AnyHandle:
    home, key = _homes[os.getpid()], dumps(origin)
    if key not in home.handles:
        async with home.opening, AsyncExitStack() as stack:
            if key not in home.handles:
                home.handles[key] = await open_singly(*origin.settings(), stack)
                home.stack.push_async_callback(stack.pop_all().aclose)
    return home.handles[key]


async def serving(ticket: Ticket) -> Handle:
    return (await handle_of(ticket.origin)).serving(ticket.task)
