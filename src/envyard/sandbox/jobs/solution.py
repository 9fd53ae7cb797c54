"""The process that runs the model's code."""

import atexit
import io
import operator
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

from envyard.sandbox.jobs import link


def _begin(name: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    return vars(module)


def run(code: str) -> int:
    """As a script. Gives its exit code."""
    space, status = _begin("__main__"), 0
    space.update(exit=sys.exit, quit=sys.exit)
    try:
        exec(compile(code, "solution.py", "exec"), space)
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException as error:
        traceback.print_exception(
            error.with_traceback(error.__traceback__ and error.__traceback__.tb_next), limit=-3
        )
        status = 1
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and not thread.daemon:
            thread.join()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        with suppress(ValueError, AttributeError):  # it was closed
            stream.flush()  # type: ignore[union-attr]
    space.clear()  # which flushes the files that it opened itself
    return status & 255


def serve(preamble: str, code: str) -> int:
    """As a module whose functions the tests call. If it fails after it has defined them, they still serve."""
    space, failure = _begin("solution"), None
    for source in (preamble, code):
        before = dict(space)
        try:
            exec(compile(source, "solution.py", "exec"), space)
        except BaseException as error:
            failure = error

    def find(name: str) -> Any:
        if failure and (name not in space or isinstance(failure, SyntaxError)):
            raise failure
        if space.get(name) is before.get(name) and hasattr(space.get("Solution"), name):  # as on LeetCode
            return getattr(space["Solution"](), name)
        return (
            eval(name, space)
            if name in space or not name.isidentifier()
            else eval(name, {"__builtins__": {}})
        )

    def call(function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return result, args if result is None else ()

    requests: dict[str, Any] = {"find": find, "call": call, "getitem": operator.getitem}
    requests |= {"next": lambda iterator: list(islice(iterator, 1))}
    requests |= {each.__name__: each for each in (getattr, setattr, iter, len, bool, str)}
    while True:
        message, answer = link.receive(), io.BytesIO()
        try:
            name, *arguments = pickle.loads(message)
            link.PlainPickler(answer, 5).dump(((), requests[name](*arguments)))
        except BaseException as error:
            kinds, answer = [kind.__name__ for kind in type(error).__mro__], io.BytesIO()
            pickle.dump((kinds, str(error)[:1000] or kinds[0]), answer, 5)
        link.send(answer.getvalue())
