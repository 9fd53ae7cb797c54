"""The decorator that makes a module a Verifiers module too."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from envyard.core.environment import Environment
from envyard.modules.find import module_of
from envyard.modules.module import Module
from envyard.modules.verifiers.releases import version
from envyard.util.errors import UsageError


def entry_point(load_environment: Callable[..., Environment]) -> Callable[..., Any]:
    """Make `load_environment` give a Verifiers environment when it is called directly, as `vf-eval` does.

    `ey.load` and every envyard command still get the function's own result.
    """
    top = sys.modules.get(load_environment.__module__.partition(".")[0])

    def module() -> Module:
        file = getattr(top, "__file__", None) or inspect.getsourcefile(load_environment)
        if not file or not Path(file).is_file():
            raise UsageError("Verifiers can load only a module that is in a file. Here, use ey.evaluate.")
        return module_of(Path(file))

    @wraps(load_environment)
    def for_verifiers(*args: Any, **kwargs: Any) -> Any:
        _require_v0()
        from envyard.bridges.verifiers.as_v0 import ProxyEnv

        positional = inspect.signature(load_environment).bind_partial(*args).arguments
        return ProxyEnv(module(), positional | kwargs)

    vars(for_verifiers)["envyard_loader"] = load_environment
    if type(top) is ModuleType:
        top.__class__ = _with_taskset(module)
    return for_verifiers


def _require_v0() -> None:
    advice = 'For the envyard environment, call ey.load("name", ...) instead.'
    try:
        import verifiers  # noqa: F401
    except ModuleNotFoundError as error:
        why = "Under @ey.entry_point a direct call gives a Verifiers environment"
        raise UsageError(f"{why}, and verifiers cannot be imported ({error}). {advice}") from None
    if version() >= (0, 4):
        raise UsageError(f"This verifiers loads tasksets by name, and not through load_environment. {advice}")


def _with_taskset(module: Callable[[], Module]) -> type[ModuleType]:
    """Verifiers 0.4 looks for classes in a module's `__all__`. They appear there only once it is running."""

    @cache
    def classes() -> dict[str, type]:
        if version() < (0, 4) or "verifiers.v1.utils.loaders" not in sys.modules:
            raise AttributeError("__all__")
        from envyard.bridges.verifiers.as_v1 import plugin_classes

        return plugin_classes(module())

    class WithTaskset(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if name == "__all__" and version() >= (0, 4):
                return [*vars(self).get("__all__", ()), *classes()]
            return super().__getattribute__(name)

        def __getattr__(self, name: str) -> Any:
            if name.startswith("Envyard") and name in classes():
                return classes()[name]
            return super().__getattribute__(name)  # which raises the usual error

    return WithTaskset
