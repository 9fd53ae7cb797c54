"""The decorator that makes a module a Verifiers module too."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from envyard.core.environment import Environment


def entry_point(load_environment: Callable[..., Environment]) -> Callable[..., Any]:
    """Make `load_environment` give a Verifiers environment when it is called directly, as `vf-eval` does.

    `ey.load` and every envyard command still get the function's own result.
    """

    @wraps(load_environment)
    def for_verifiers(*args: Any, **kwargs: Any) -> Any:
        from envyard.bridges.verifiers.export import as_v0

        return as_v0(load_environment, args, kwargs)

    for_verifiers.__dict__["envyard_loader"] = load_environment
    return for_verifiers
