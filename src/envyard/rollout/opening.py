"""Opening the handle that a run's settings describe."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from envyard.core.environment import Environment
from envyard.core.errors import UsageError
from envyard.core.types import EnvError
from envyard.modules.find import Module, find
from envyard.runs.metadata import Metadata
from envyard.workers.connect import NeedsVenv, connect
from envyard.workers.handle import Handle
from envyard.workers.mixed import AnyHandle, MixedHandle
from envyard.workers.wire import Spec
from envyard.workers.worker import Limits


async def open_environment(
    run: Metadata,
    source: Module | Environment | None,
    stack: AsyncExitStack,
    output: Callable[[bytes], None] = lambda line: None,
    salt: int = 0,
) -> AnyHandle:
    """The source, or for None the run's mix. It stays open as long as `stack` does."""

    async def open_one(source: Module | Environment, args: dict[str, object]) -> Handle:
        spec = Spec(source, args, run.cwd, [run.split], salt) if isinstance(source, Module) else source
        limits = Limits(run.step_timeout, run.memory_limit)
        try:
            return await stack.enter_async_context(connect(spec, run.workers, limits, output, run.ray))
        except EnvError as error:
            raise UsageError(f"{run.env_id}: {error}") from None

    if source is not None:
        return await open_one(source, run.env_args)
    try:
        handles = {label: await open_one(find(m.name), m.args) for label, m in run.mix.items()}
        return MixedHandle(handles, run.mix)
    except NeedsVenv as error:  # one process cannot move into several venvs
        raise UsageError(str(error)) from None
