"""Guards for graders that must handle a model's text: a limit on CPU time, and a test for plain formulas."""

import ast
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_FUNCTIONS = re.compile(
    r"a?(sin|cos|tan|cot|sec|csc)h?|arc(sin|cos|tan)|exp|log|ln|sqrt|cbrt|root|[Aa]bs|sign|erfi?|Ei|Si|Ci|Rational"
)
_VARIABLE = re.compile(r"[A-Za-z]\d?|pi|oo")
_STRUCTURE = (ast.BinOp, ast.UnaryOp, ast.Call, ast.Load)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Pow, ast.BitXor, ast.UAdd, ast.USub)


class _Interrupt(BaseException):
    """Not an Exception, so that most handlers let it through."""


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Raise TimeoutError if the block computes for longer, even if it catches the interruption.

    CPU time, unlike the clock, does not depend on how busy the machine is. The limit needs the main
    thread, which workers give, and is off elsewhere and on Windows.
    """
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    armed, fired = True, False

    def interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal fired
        fired = fired or armed
        # On the way into the block or out of it, nothing would catch the interruption.
        if armed and frame and frame.f_globals.get("__name__") not in (__name__, "contextlib"):
            raise _Interrupt

    previous = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds, 0.05)  # again and again, for code with a bare `except`
    try:
        yield
    except BaseException as error:
        if not (fired and isinstance(error, _Interrupt | Exception)):
            raise
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    if fired:
        raise TimeoutError(f"It took more than {seconds:g} s of CPU time.")


def is_formula(text: str) -> bool:
    """Whether the text has only numbers, one-letter variables, arithmetic and elementary functions.

    Such text can do nothing but compute when `eval` or sympy reads it. It can still take for ever.
    """
    if len(text) > 10_000 or not re.fullmatch(r"[\w\s+\-*/^().,]+", text, re.ASCII):
        return False
    try:
        nodes = list(ast.walk(ast.parse(" ".join(text.split()), mode="eval").body))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    called = {node.func for node in nodes if isinstance(node, ast.Call)}

    def allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return bool((_FUNCTIONS if node in called else _VARIABLE).fullmatch(node.id))
        if isinstance(node, ast.Constant):
            return node not in called and type(node.value) in (int, float)
        return node not in called and isinstance(node, _STRUCTURE + _OPERATORS)

    return all(map(allowed, nodes))
