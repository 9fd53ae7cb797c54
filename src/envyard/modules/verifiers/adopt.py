"""Telling a Verifiers module's product from ours, and wrapping it. Verifiers is imported only then."""

import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from envyard.core.environment import Environment
from envyard.modules.verifiers.releases import version
from envyard.util.errors import UsageError


def adopt_v0(name: str, product: object) -> Environment | None:
    """Wrap a Verifiers v0 environment as one of ours. Gives None for anything else."""
    theirs = (kind for kind in type(product).__mro__ if kind.__module__.startswith("verifiers."))
    if not any(kind.__name__ == "Environment" for kind in theirs):
        return None
    from envyard.modules.verifiers.v0 import V0Environment

    return V0Environment(name, product)


def adopt_v1(name: str, imported: ModuleType, args: Mapping[str, Any]) -> Environment | None:
    """Wrap the v1 taskset that a module exports. Gives None if it exports none."""
    base = getattr(sys.modules.get("verifiers.v1"), "Taskset", None)
    exported = (getattr(imported, each, None) for each in getattr(imported, "__all__", ()))
    if base is None or not any(isinstance(kind, type) and issubclass(kind, base) for kind in exported):
        return None
    if version() < (0, 4):
        raise UsageError(
            f"{name} is a v1 taskset, which needs verifiers 0.4.0. ey.evaluate builds it a venv."
        )
    from envyard.modules.verifiers.v1 import V1Environment

    # Verifiers imports it by this id, and would take a taskset of its own before one of the same name.
    taskset_id = f"envyard_{imported.__name__.lower()}"
    sys.modules[taskset_id] = imported
    return V1Environment(name, taskset_id, args)


@contextmanager
def signals_kept() -> Iterator[None]:
    """Restore the handlers of Ctrl-C and SIGTERM, which a v0 environment replaces when it is made."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
