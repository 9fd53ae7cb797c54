"""Opening an environment for an interface that sees one episode at a time."""

from contextlib import AsyncExitStack

from envyard.core.errors import UsageError
from envyard.core.text import pass_on
from envyard.modules.find import Module
from envyard.rollout.opening import open_environment
from envyard.runs.metadata import Metadata
from envyard.workers.mixed import AnyHandle


async def open_singly(run: Metadata, module: Module | None, stack: AsyncExitStack) -> AnyHandle:
    """Refuses group rewards. There is no run folder, so what the environment prints goes to stderr."""
    handle = await open_environment(run, module, stack, pass_on)
    for name, about in (handle.description.members or {run.env_id: handle.description}).items():
        if about.has_group_rewards:
            raise UsageError(
                f"{name} has group rewards, which one episode cannot earn. "
                "Use `envyard eval` or `envyard train`."
            )
    return handle
