"""Keeps the global random generators of one episode apart from everyone else's."""

import os
import random
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager
from functools import cache, partial
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from envyard.util.calling import T


@types.coroutine
def await_within(context: AbstractContextManager[Any], call: Awaitable[T]) -> Generator[Any, Any, T]:
    """Await a coroutine inside `context`, leaving the context whenever the coroutine waits.

    So the context sees StopIteration when the coroutine returns, and no exception when it waits.
    """
    coroutine: Any = call
    resume, value = coroutine.send, None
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


class _Global(NamedTuple):
    """A global Mersenne Twister. `undraw` gives the state that came one `draw` before."""

    seed: Callable[[int], object]
    save: Callable[[], Any]
    restore: Callable[[Any], object]
    draw: Callable[[], int]
    undraw: Callable[[Any], Any]


_PYTHONS = _Global(
    seed=random.seed,
    save=random.getstate,
    restore=random.setstate,
    draw=partial(random.getrandbits, 32),
    undraw=lambda state: (state[0], (*state[1][:-1], state[1][-1] - 1), state[2]),
)


@cache
def _numpys(module: Any) -> _Global:
    return _Global(
        seed=lambda seed: module.seed(seed % 2**32),
        save=module.get_state,
        restore=module.set_state,
        draw=partial(module.randint, 2**32, dtype="uint32"),
        # The state is a dict if a module has put in a generator of another kind.
        undraw=lambda state: (*state[:2], state[2] - 1, *state[3:]) if isinstance(state, tuple) else state,
    )


def generators() -> dict[str, _Global]:
    """The global random generators, by name. numpy's is among them only if numpy has been imported."""
    numpy = "numpy" in sys.modules and getattr(sys.modules["numpy"], "random", None)
    return {"random": _PYTHONS, "numpy": _numpys(numpy)} if numpy else {"random": _PYTHONS}


class _SeedsNumpy:
    """An import hook, for code that first imports numpy in the middle of a seeded call."""

    seed: int | None = None

    @classmethod
    def use(cls, seed: int | None) -> None:
        cls.seed = seed
        if seed is not None and "numpy.random" not in sys.modules and cls not in sys.meta_path:
            sys.meta_path.insert(0, cls)

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> Any:
        if name != "numpy.random" or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_seed(module: Any) -> None:
            execute(module)
            module.seed(None if cls.seed is None else cls.seed % 2**32)

        loader.exec_module = execute_and_seed
        return spec


def seed_globals(seed: int) -> None:
    _SeedsNumpy.use(seed)
    for generator in generators().values():
        generator.seed(seed)


class RngState:
    """A private state of `random` and `numpy.random`, in force inside `with`.

    Unless it is `lasting`, it serves one call, and saves the cost of reading the state back at the end.

    Seeding is several times faster than saving and restoring, and most episodes never draw. So a lasting
    one is seeded anew for as long as the next number is still the seed's first.
    """

    def __init__(self, seed: int, lasting: bool = False) -> None:
        self._seed = seed
        self._lasting = lasting
        self._first: dict[str, int] = {}
        self._saved: dict[str, Any] = {}

    def __enter__(self) -> None:
        _SeedsNumpy.use(self._seed)
        for name, generator in generators().items():
            if name in self._saved:
                generator.restore(self._saved[name])
                continue
            generator.seed(self._seed)
            if self._lasting and name not in self._first:
                self._first[name] = generator.draw()
                generator.seed(self._seed)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and not self._lasting:
            return
        for name, generator in generators().items():
            if name in self._saved or name not in self._first:
                self._saved[name] = generator.save()
            elif generator.draw() != self._first[name]:
                self._saved[name] = generator.undraw(generator.save())


class PreservedRng:
    """Leaves the caller's generators as it found them, for episodes played in the caller's process.

    Threads take turns inside it. One that stays for seconds is not waited for: it may be waiting for us.
    """

    _lock = threading.RLock()
    _turns = 0
    _overlong = -1  # the turn that nobody waits for any more

    def __enter__(self) -> None:
        cls = PreservedRng
        self._held = False
        while not self._held and (turn := cls._turns) != cls._overlong:
            if cls._lock.acquire(timeout=5):
                cls._turns, self._held = cls._turns + 1, True
            elif turn == cls._turns:
                cls._overlong = turn
        self._seed = _SeedsNumpy.seed
        self._saved = {name: generator.save() for name, generator in generators().items()}

    def __exit__(self, *_: object) -> None:
        for name, generator in generators().items():
            if name in self._saved:
                generator.restore(self._saved[name])
            else:  # imported meanwhile, and so seeded by us
                generator.seed(int.from_bytes(os.urandom(4)))
        _SeedsNumpy.use(self._seed)
        if self._held:
            PreservedRng._turns += 1
            PreservedRng._lock.release()
