"""Between the tests' process and the solution's. Towards the tests, only plain data crosses.

A pickle from the solution can name no function or class. Any object of its own stays with it, and the tests
get a `Remote`, which equals nothing but itself.
"""

import io
import os
import pickle
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

_LINK = 4  # the descriptor
_MOST_BYTES = 2**28
_BUILT_IN: tuple[Any, ...] = (int, float, str, bytes, bytearray, list, tuple, set, frozenset, dict)
_MADE_OF_PLAIN_DATA: dict[str, Callable[..., Any]] = {
    "complex": complex,
    "range": range,
    "deque": deque,
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    "plain": lambda value: value,
    "Decimal": lambda text: import_module("decimal").Decimal(text),
    "Fraction": lambda text: import_module("fractions").Fraction(text),
    "ndarray": lambda values: import_module("numpy").array(values),
    **{
        name: lambda text, name=name: getattr(import_module("datetime"), name).fromisoformat(text)
        for name in ("date", "time", "datetime")
    },
    "timedelta": lambda *parts: import_module("datetime").timedelta(*parts),
}

kept: list[Any] = []  # in the solution's process: the objects for which the tests have a `Remote`


def send(data: bytes) -> None:
    unsent = memoryview(len(data).to_bytes(8) + data)
    while unsent:
        unsent = unsent[os.write(_LINK, unsent) :]


def receive() -> bytes:
    size = int.from_bytes(_read(8))
    if size > _MOST_BYTES:
        raise EOFError
    return _read(size)


def _read(size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (part := os.read(_LINK, min(size - len(data), 1 << 20))):
            raise EOFError
        data += part
    return bytes(data)


def made(kind: str, *parts: Any) -> Any:
    """Stands in a pickle for whatever builds a value of this kind."""
    return kept[parts[0]] if kind == "remote" else _MADE_OF_PLAIN_DATA[kind](*parts)


class PlainPickler(pickle.Pickler):
    """The solution's. It is asked only about what is not of a built-in type exactly."""

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is made or type(value) is bytearray else (made, _parts(value))


def _parts(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    name, module = kind.__name__, kind.__module__
    if module == "numpy" and hasattr(value, "tolist"):
        return "ndarray" if name == "ndarray" else "plain", value.tolist()
    if kind is complex:
        return name, value.real, value.imag
    if kind is range:
        return name, value.start, value.stop, value.step
    if kind in (deque, Counter, OrderedDict):
        return name, list(value) if kind is deque else dict(value)
    if module in ("decimal", "fractions", "datetime") and name in _MADE_OF_PLAIN_DATA:
        is_span = name == "timedelta"
        return (name, value.days, value.seconds, value.microseconds) if is_span else (name, str(value))
    if base := next((each for each in _BUILT_IN if isinstance(value, each)), None):
        return "plain", str.__str__(value) if base is str else base(value)
    if module == "builtins" and name in ("dict_keys", "dict_items"):
        return "plain", set(value)
    number = next((at for at, each in enumerate(kept) if each is value), len(kept))
    kept[number : number + 1] = [value]
    return "remote", number, name


class CodeFailed(Exception):
    """The solution has ended, or has sent what is no answer."""


class Remote:
    """In the tests' process, an object of the solution's. Comparisons and arithmetic are never passed on."""

    calls = 0
    _known: dict[int, "Remote"] = {}

    def __init__(self, number: int, name: str) -> None:
        vars(self).update(_number=number, _name=name)

    def __repr__(self) -> str:
        return f"<{self._name} object>"

    def __reduce__(self) -> Any:
        return made, ("remote", self._number)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        Remote.calls += 1
        result, changed = ask("call", self, args, kwargs)
        # Only a function that returns nothing may change its arguments, or it could change what is expected.
        for own, theirs in zip(args, changed, strict=False) if result is None else ():
            if type(own) is type(theirs) is list:
                own[:] = theirs
            elif type(own) is type(theirs) and type(own) in (dict, set):
                own.clear()
                own.update(theirs)
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return ask("getitem", self, key)

    def __iter__(self) -> Iterator[Any]:
        inner = ask("iter", self)
        while more := ask("next", inner):
            yield more[0]

    def __next__(self) -> Any:
        return next(iter(self))

    def __len__(self) -> int:
        return int(ask("len", self))

    def __bool__(self) -> bool:
        return bool(ask("bool", self))

    def __str__(self) -> str:
        return str(ask("str", self))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        def make(kind: str, *parts: Any) -> Any:  # a new function each time, so that altering it does nothing
            if kind == "remote":
                return Remote._known.setdefault(parts[0], Remote(*parts))
            return _MADE_OF_PLAIN_DATA[kind](*parts)

        return make


class NotPlain(BaseException):
    """The tests pass something that cannot cross. That is no fault of the solution's."""


def ask(*request: Any) -> Any:
    """In the tests' process: have the solution's do something, and give its result or raise its error."""
    try:
        message = pickle.dumps(request, 5)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise NotPlain(error) from None
    try:
        send(message)
        raised, value = _PlainUnpickler(io.BytesIO(receive())).load()
        kinds = [getattr(sys.modules["builtins"], name, None) for name in raised]
    except (EOFError, OSError):
        raise CodeFailed("The program ended before it had answered.") from None
    except Exception:
        raise CodeFailed("The program's answer could not be read.") from None
    if not raised:
        return value
    # Not one that a test framework takes for a pass or a skip, or that would end a test's loop early.
    kind = next((k for k in kinds if isinstance(k, type) and issubclass(k, Exception)), CodeFailed)
    error_type = CodeFailed if issubclass(kind, StopIteration | UnicodeError | ExceptionGroup) else kind
    raise error_type(str(value))
