"""Our workers, held open for Verifiers. They live on a loop of their own, whichever loops Verifiers uses."""

import atexit
import json
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack
from itertools import count
from typing import Any

from envyard.core.types import Task
from envyard.modules.module import Module
from envyard.rollout.blocking import wait_for
from envyard.rollout.loop import LiveRollout
from envyard.rollout.opening import open_environment
from envyard.rollout.settings import EnvSpec
from envyard.util.errors import UsageError
from envyard.util.plain import plain
from envyard.util.text import pass_on
from envyard.workers.codec import task_as_json, task_from_json


class Proxy:
    def __init__(self, module: Module, args: dict[str, Any]) -> None:
        self.name = module.name
        stack = AsyncExitStack()
        opening = open_environment(
            EnvSpec(env_id=module.name, env_args=args, cwd=os.getcwd(), source=module), None, pass_on
        )
        self.handle = wait_for(stack.enter_async_context(opening))
        atexit.register(lambda: wait_for(stack.aclose()))

    def size(self, split: str) -> int | None:
        return wait_for(self.handle.size(split))

    def tasks(self, split: str) -> Iterator[Task]:
        size = self.size(split)
        for index in count() if size is None else range(size):
            yield wait_for(self.handle.task(split, index))

    def play(self, packed: str) -> LiveRollout:
        """Start a rollout of the task. Its methods must be awaited through `await_in_background`."""
        return LiveRollout(self.handle, task_from_json(json.loads(packed)))

    def no_group_rewards(self, where: str) -> None:
        if self.handle.description.has_group_rewards:
            raise UsageError(f"{self.name} has group rewards, and {where} scores one episode at a time.")


def pack_task(task: Task) -> str:
    """Serialise a task as text, since a dataset would give every row the same fields and types."""
    return json.dumps(plain(task_as_json(task)))
