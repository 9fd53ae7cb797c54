"""What `envyard serve` offers, as an environment again."""

from typing import Any
from urllib.parse import quote

from envyard.bridges.openenv.client import Line, Server
from envyard.bridges.openenv.protocol import About
from envyard.core.environment import Bridged, Environment, Episode
from envyard.core.types import Reply, Score, Step, Task, Transcript


class Served(Environment):
    deterministic = False  # a live service

    def __init__(self, server: Server, about: About) -> None:
        self._server, self._path = server, "/" + quote(about.name, safe="")
        self.splits, self.has_levels = about.splits, about.has_levels
        self.single_turn, self.prefill = about.single_turn, about.prefill
        self.pass_threshold, self.pass_metric = about.pass_threshold, about.pass_metric

    def size(self, split: str) -> int | None:
        size: int | None = self._server.ask(f"{self._path}/num_tasks", {"split": split})["num_tasks"]
        return size

    def task(self, split: str, index: int, difficulty: int | None = None) -> Task:
        choice = {"split": split, "index": index, "difficulty": difficulty if self.has_levels else None}
        task = self._server.ask(f"{self._path}/task", choice)["task"]
        return Task(task["id"], task["prompt"], info=choice, tags=task["tags"])

    def episode(self, task: Task) -> Episode:
        return _Conversation(Line(self._server), task)


class _Conversation(Bridged):
    def __init__(self, line: Line, task: Task) -> None:
        self._line, self._task = line, task
        self._last: dict[str, Any] = {}

    async def reset(self) -> Step:
        return self._read(await self._line.reset(self._task.info))

    async def take(self, reply: Reply) -> Step:
        action = {**reply.message, "finish_reason": reply.finish_reason, "usage": reply.usage}
        return self._read(await self._line.say("step", action))

    def _read(self, result: dict[str, Any]) -> Step:
        self._last, seen = result, result["observation"]
        cut = result["done"] and result["metadata"]["stop_condition"] == "max_turns"
        ended = result["done"] and not cut
        extras = {name: seen.get(name) for name in ("prefill", "context", "tools")}
        return Step(seen["messages"], terminated=ended, truncated=cut, **extras)

    async def score(self, transcript: Transcript) -> Score:
        if not self._last["done"]:
            reason = "context_overflow" if transcript.stop_condition == "context_overflow" else "max_turns"
            self._read(await self._line.say("step", {"stop": reason}))
        return Score(self._last["reward"], self._last["metadata"]["metrics"])

    async def close(self) -> None:
        await self._line.close()
