"""Calling authors' functions, which are sync or async and ask for their arguments by name."""

import inspect
import os
import types
from collections.abc import Callable, Collection, Generator, Mapping
from typing import Any, cast

from envyard.core.errors import UsageError, suggest
from envyard.core.types import MaybeAsync, T

_CORE = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), name, "") for name in ("core", "kinds")
)


@types.coroutine
def _pause() -> Generator[None, None, None]:
    yield


async def settle(value: MaybeAsync[T]) -> T:
    """The value, awaited if need be."""
    if not hasattr(value, "__await__"):
        return value
    # Workers start each call outside any event loop, where sync code is fastest and free to use
    # asyncio.run. This pause is their cue to move the call into one. The core's own coroutines need
    # none, as they wait only through this function.
    if not (
        inspect.iscoroutine(value) and value.cr_code.co_filename.startswith(_CORE)
    ) or value.cr_code.co_filename.endswith("relay.py"):
        await _pause()
    return cast(T, await value)


def name_of(func: Callable[..., Any]) -> str:
    func = getattr(func, "func", func)  # see through functools.partial
    return str(getattr(func, "__name__", type(func).__name__)).strip("<>")


class ByName:
    """A function that is passed just those of the offered values that its parameters name."""

    def __init__(self, func: Callable[..., Any], offered: Collection[str]) -> None:
        if not callable(func):
            raise UsageError(f"Expected a function, but got {func!r}.")
        self.func = func
        self.names: list[str] = []
        self.takes_all = False
        bound = getattr(func, "keywords", {})
        for name, parameter in inspect.signature(func).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_all = True
            elif parameter.kind is parameter.VAR_POSITIONAL or name in bound:
                continue
            elif name in offered:
                self.names.append(name)
            elif parameter.default is parameter.empty:
                raise UsageError(
                    f'{name_of(func)}() asks for "{name}", which is not on offer. {suggest(name, offered)}'
                )
        self._bound = set(bound)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        names = values.keys() - self._bound if self.takes_all else self.names
        return self.func(**{name: values[name] for name in names})
