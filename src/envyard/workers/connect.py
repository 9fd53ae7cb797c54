"""Opening a handle on an environment."""

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, chdir

from envyard.core.chance import Undisturbed
from envyard.core.environment import Environment
from envyard.core.errors import UsageError
from envyard.modules.find import Module
from envyard.modules.load import explain
from envyard.modules.venvs import interpreter_for
from envyard.workers.calls import Site
from envyard.workers.handle import Handle
from envyard.workers.in_process import InProcess
from envyard.workers.launcher import Launcher
from envyard.workers.pool import Pool
from envyard.workers.wire import Spec
from envyard.workers.worker import Limits


class NeedsVenv(UsageError):
    """The module was to run in this process, but needs another interpreter."""

    def __init__(self, module: Module, python: str) -> None:
        super().__init__(
            f"{module.name} needs its own venv, so it cannot run in this process. Leave workers on."
        )
        self.python = python


@asynccontextmanager
async def connect(
    source: Spec | Environment,
    workers: int | None,
    limits: Limits,
    output: Callable[[bytes], None],
    ray: str | None = None,
) -> AsyncIterator[Handle]:
    """A live environment runs in this process, as with `workers=0`. `output` gets what workers print."""
    site: Site
    if ray:
        if isinstance(source, Environment) or workers == 0:
            raise UsageError(
                "--ray needs a module that runs in workers. A live object, --workers 0 and an "
                "environment with its own eval_runner all run in this process."
            )
        from envyard.workers.cluster.site import Cluster

        site = Cluster(ray, source, limits, workers, output)
    elif isinstance(source, Environment):
        site = InProcess(source)
    elif workers == 0:
        site = InProcess(_load_here(source))
    else:
        site = Pool(Launcher(source, interpreter_for(source.module), limits.seconds, output), limits, workers)
    try:
        await site.start()
        yield await Handle.open(site)
    finally:
        await site.close()


def _load_here(spec: Spec) -> Environment:
    module = spec.module
    if (python := interpreter_for(module)) != sys.executable:
        raise NeedsVenv(module, python)
    try:
        with Undisturbed(), chdir(spec.cwd):
            return spec.load()
    except (Exception, SystemExit) as error:
        raise explain(error, module) from error
