"""Keeps the global random generators of one episode apart from everyone else's."""

import random
import sys
import types
from collections.abc import Coroutine, Generator
from contextlib import AbstractContextManager
from typing import Any

from envyard.core.types import T


@types.coroutine
def within(context: AbstractContextManager[Any], coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await a coroutine inside `context`, leaving the context whenever the coroutine waits.

    So the context sees StopIteration when the coroutine returns, and no exception when it waits.
    """
    resume: Any = coroutine.send
    value: Any = None
    while True:
        try:
            with context:
                waiting_for = resume(value)
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            resume, value = coroutine.send, (yield waiting_for)
        except BaseException as error:
            resume, value = coroutine.throw, error


def numpy_random() -> Any:
    return getattr(sys.modules.get("numpy"), "random", None)


def _save() -> tuple[Any, Any]:
    numpy = numpy_random()
    return random.getstate(), numpy and numpy.get_state()


def _restore(saved: tuple[Any, Any]) -> None:
    random.setstate(saved[0])
    if saved[1]:
        numpy_random().set_state(saved[1])


def seed_globals(seed: int) -> None:
    random.seed(seed)
    if numpy := numpy_random():
        numpy.seed(seed % 2**32)


class Chance:
    """A private state of `random` and `numpy.random`, in force inside `with`.

    Unless it is `lasting`, it serves one call, and saves the cost of reading the state back at the end.
    """

    def __init__(self, seed: int, lasting: bool = False) -> None:
        self._seed = seed
        self._lasting = lasting
        self._saved: tuple[Any, Any] | None = None

    def __enter__(self) -> None:
        if self._saved:
            _restore(self._saved)
        else:
            seed_globals(self._seed)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._lasting or kind is None:
            self._saved = _save()


class Undisturbed:
    """Leaves the caller's generators as it found them, for episodes played in the caller's process."""

    def __enter__(self) -> None:
        self._saved = _save()

    def __exit__(self, *_: object) -> None:
        _restore(self._saved)
