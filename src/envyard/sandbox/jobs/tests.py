"""The process that runs the tests, and makes the verdict. It writes a line for each test."""

import builtins
import marshal
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

from envyard.sandbox.jobs import link

FILE = "tests.py"


def _tell(*words: object) -> None:
    os.write(1, " ".join(" ".join(map(str, words)).split())[:2000].encode(errors="replace") + b"\n")


class _Names(dict[str, Any]):
    """The built-in names. One that the tests do not define is a standard module, or else the solution's."""

    def __missing__(self, name: str) -> Any:
        if name.startswith("__"):
            raise KeyError(name)
        return import_module(name) if name in sys.stdlib_module_names else link.ask("find", name)


def close(one: Any, other: Any, tolerance: float) -> bool:
    """Equal, or else alike but for floats that are near."""
    if isinstance(one, int | float) and isinstance(other, int | float) and float in (type(one), type(other)):
        both_nan = one != one and other != other
        return both_nan or math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance)
    if type(one) is type(other) and isinstance(one, list | tuple | dict) and len(one) == len(other):
        keys = one if isinstance(one, dict) else range(len(one))
        has_all = not isinstance(one, dict) or one.keys() == other.keys()
        return has_all and all(close(one[key], other[key], tolerance) for key in keys)
    return bool(one == other)


@contextmanager
def _test(number: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frame, line = error.__traceback__, 0
        while frame:
            line = frame.tb_lineno if frame.tb_frame.f_code.co_filename == FILE else line
            frame = frame.tb_next
        _tell(
            "failed",
            number,
            line,
            f"{type(error).__name__}: {error}".removeprefix("CodeFailed: ").rstrip(": "),
        )
    else:
        _tell("passed", number)


def _named_tests(space: dict[str, Any]) -> Iterator[tuple[str, Callable[[], object]]]:
    """As pytest and unittest would find them."""
    for name, value in list(space.items()):
        if isinstance(value, FunctionType) and name.startswith("test") and not value.__code__.co_argcount:
            yield name, value
        elif isinstance(value, type) and value.__module__ == "solution":
            is_case = hasattr(value, "debug") and hasattr(value, "assertEqual")
            for method in (each for each in dir(value) if each.startswith("test")):
                if is_case or name.startswith("Test"):
                    yield f"{name}.{method}", value(method).debug if is_case else getattr(value(), method)


def run(preamble: str, compiled: bytes, entry_point: str | None, uncalled: list[str]) -> int:
    """`uncalled` are the tests' functions that nothing in them calls."""
    sys.stdout = sys.stderr
    # The tests' classes have the solution's module, so that an instance can cross as the solution's own.
    module = sys.modules["solution"] = ModuleType("solution")
    space, tests = vars(module), marshal.loads(compiled)
    assert isinstance(tests, CodeType)
    names = _Names(vars(builtins), __test__=_test, __close__=close)
    space.update(__builtins__=names, __getattr__=_from_solution)
    with suppress(SyntaxError):  # it may be no more than a function's first line
        exec(preamble, space)
    try:
        with _test("all"):
            if entry_point:
                space["candidate"] = space[entry_point] = link.ask("find", entry_point)
            exec(tests, space)
            if "check" in uncalled:
                space["check"](space["candidate"])
            for name, test in _named_tests(space):
                if name.partition(".")[0] in uncalled:
                    with _test(name):
                        test()
    except link.NotPlain as error:
        _tell("unfit", error)
    _tell("calls", link.Remote.calls)
    return 0


def _from_solution(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return link.ask("find", name)
