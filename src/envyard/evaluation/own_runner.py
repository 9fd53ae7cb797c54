"""Evaluation by an environment's own `eval_runner`, in place of the scheduler."""

import asyncio
import inspect
from collections import Counter
from itertools import count
from time import monotonic
from typing import Any

import msgspec

from envyard.core.environment import Environment
from envyard.core.policy import Policy, Request
from envyard.core.types import Failure, Rollout
from envyard.evaluation.writer import RunWriter
from envyard.runs.metadata import Metadata
from envyard.runs.run import Run
from envyard.runs.store import RunFolder
from envyard.util.calling import maybe_await
from envyard.util.errors import UsageError
from envyard.util.messages import Message, as_messages
from envyard.util.plain import derive_seed, json_safe, plain
from envyard.util.system import in_background
from envyard.workers.handle import Handle
from envyard.workers.in_process import InProcess


async def play_own(
    run: Metadata, handle: Handle, policy: Policy, folder: RunFolder | None, keep: bool
) -> Run:
    backend, began = handle.modules[""].backend, monotonic()
    assert isinstance(backend, InProcess)
    rollouts = await _call_runner(backend.env, policy, run)
    run.num_examples = 1 + max(rollout.example_id for rollout in rollouts)
    run.rollouts_per_example = 1 + max(rollout.rollout_index for rollout in rollouts)
    run.time = monotonic() - began
    writer = RunWriter(run, handle, folder, keep=keep)
    writer.tally.total = len(rollouts)
    writer.add(rollouts)
    await writer.summarize()
    return writer.finish()


async def _call_runner(env: Environment, policy: Policy, run: Metadata) -> list[Rollout]:
    """The runner's rollouts, numbered by task. A sync runner gets a sync policy, and a thread to wait in."""
    runner = env.eval_runner
    assert runner is not None
    loop, asked = asyncio.get_running_loop(), count()

    async def ask(messages: list[Message] | str, tools: list[dict[str, Any]] | None = None) -> Message:
        seed = None if run.seed is None else derive_seed(run.seed, next(asked))
        return (await policy.act(Request(as_messages(messages), tools, seed=seed))).message

    def ask_and_wait(messages: list[Message] | str, tools: list[dict[str, Any]] | None = None) -> Message:
        return asyncio.run_coroutine_threadsafe(ask(messages, tools), loop).result()

    wanted = inspect.signature(runner).parameters
    counts = {
        name: getattr(run, name)
        for name in ("num_examples", "rollouts_per_example", "split")
        if name in wanted
    }
    try:
        if inspect.iscoroutinefunction(runner):
            results = list(await maybe_await(runner(env, ask, **counts)))
        else:
            results = await in_background(lambda: list(runner(env, ask_and_wait, **counts)))
        rollouts = [msgspec.convert(json_safe(plain(result)), Rollout) for result in results]
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"The eval_runner failed: {type(error).__name__}: {error}") from error
    if not rollouts:
        raise UsageError("The eval_runner returned no rollouts.")
    return _numbered(rollouts)


def _numbered(rollouts: list[Rollout]) -> list[Rollout]:
    """Rollouts with one `task_id`, or failing that one `example_id`, are a group."""
    has_positions = any(rollout.example_id or rollout.rollout_index for rollout in rollouts)
    tasks: dict[object, int] = {}
    seen: Counter[int] = Counter()
    for position, rollout in enumerate(rollouts):
        key = rollout.task_id or (rollout.example_id if has_positions else position)
        rollout.example_id = tasks.setdefault(key, len(tasks))
        rollout.rollout_index = seen[rollout.example_id]
        seen[rollout.example_id] += 1
        rollout.task_id = rollout.task_id or str(key)
        if rollout.reward is None or rollout.error:
            rollout.reward = None
            rollout.error = rollout.error or Failure("ValueError", "The eval_runner gave no finite reward.")
        rollout.is_completed = rollout.error is None
    return rollouts
