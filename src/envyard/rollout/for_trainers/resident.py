"""Environments that stay open inside a trainer's process, on an event loop of their own.

Trainers call from any thread or loop, and never say when they are done. So each environment is opened on
first use, shared by the whole process, and closed at exit.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any

from envyard.core.plain import dumps
from envyard.core.types import T
from envyard.rollout.for_trainers.singly import open_singly
from envyard.rollout.for_trainers.tickets import Origin, Ticket
from envyard.workers.handle import Handle
from envyard.workers.mixed import AnyHandle


class _Home:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.stack = AsyncExitStack()
        self.handles: dict[bytes, AnyHandle] = {}
        self.opening = asyncio.Lock()
        threading.Thread(target=self.loop.run_forever, name="envyard", daemon=True).start()


_homes: dict[int, _Home] = {}  # by process, since a fork inherits neither the thread nor the workers
_starting = threading.Lock()


def _home() -> _Home:
    with _starting:
        if os.getpid() not in _homes:
            _homes[os.getpid()] = _Home()
        return _homes[os.getpid()]


@atexit.register
def close_all() -> None:
    if home := _homes.get(os.getpid()):
        home.handles.clear()
        submit(home.stack.aclose()).result()


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Whatever touches a resident handle runs through this, or through `run`."""
    return asyncio.run_coroutine_threadsafe(coroutine, _home().loop)


async def run(coroutine: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(submit(coroutine))


async def handle_of(origin: Origin) -> AnyHandle:
    home, key = _home(), dumps(origin)
    if key not in home.handles:
        async with home.opening, AsyncExitStack() as stack:
            if key not in home.handles:
                home.handles[key] = await open_singly(*origin.settings(), stack)
                home.stack.push_async_callback(stack.pop_all().aclose)
    return home.handles[key]


async def serving(ticket: Ticket) -> Handle:
    return (await handle_of(ticket.origin)).serving(ticket.task)
