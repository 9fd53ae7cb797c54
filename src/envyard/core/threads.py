"""Blocking work beside an event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future

from envyard.core.types import T


def in_background(func: Callable[[], T]) -> "asyncio.Future[T]":
    """Like `asyncio.to_thread`, but neither Ctrl-C nor the exit waits for it."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(func())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
