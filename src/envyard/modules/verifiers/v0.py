"""A Verifiers v0 environment as one of ours. Its own rollout loop runs, with us as its model."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import verifiers as vf
from openai.types.chat import ChatCompletion
from verifiers.clients.openai_chat_completions_client import OpenAIChatCompletionsClient

from envyard.core.environment import Environment
from envyard.core.errors import UsageError
from envyard.core.plain import plain
from envyard.core.types import Message, Score, Step, Task, Transcript
from envyard.kinds.relay import Relay, since_last_reply, tidy
from envyard.kinds.tasks import Rows, make_task
from envyard.modules.verifiers import v0_rubric
from envyard.policies.apis.served.chat import write_reply

COLUMNS = "verifiers_columns"  # in a task's info: the rest of its row
_LIVE_SERVICES = ("Judge", "Sandbox", "CliAgent", "Browser", "MCP", "OpenEnv")  # in the names of classes


class V0Environment(Environment):
    def __init__(self, env: Any) -> None:
        self.env = env
        members = list(_members(env))
        rubrics = list({id(r): r for member in members for r in v0_rubric.leaves(member.rubric)}.values())
        for key, rubric in enumerate(rubrics):
            v0_rubric.make_strict(rubric, key)
        self.has_group_rewards = any(map(v0_rubric.needs_group, rubrics))
        kinds = " ".join(kind.__name__ for part in (*members, *rubrics) for kind in type(part).__mro__)
        if hasattr(env, "deterministic") or any(name in kinds for name in _LIVE_SERVICES):
            self.deterministic = getattr(env, "deterministic", False)
        self.forfeit_reward = getattr(env, "forfeit_reward", None)
        self.pass_threshold = env.pass_threshold
        # As in Verifiers, the training set stands in for a missing evaluation set.
        sources = {"train": env.get_dataset, "eval": env.get_eval_dataset}
        if env.dataset is None and env.dataset_source is None:
            del sources["train"]
        self._rows = {split: Rows(partial(_Table, get), f"the {split} set") for split, get in sources.items()}
        self.splits = tuple(self._rows)
        if type(env) is vf.SingleTurnEnv and not env.tool_defs and self.size("eval"):
            first = self.task("eval", 0)
            self.single_turn = "tool_defs" not in first.info
            self.has_oracle = self._oracle_is_a_guess = first.answer not in (None, "")

    def size(self, split: str) -> int | None:
        if split not in self._rows:
            raise UsageError.unknown("split", split, self._rows)
        return self._rows[split].size

    def task(self, split: str, index: int, difficulty: int | None = None) -> Task:
        if not 0 <= index < (self.size(split) or 0):
            raise IndexError(f'The split "{split}" has no task {index}.')
        task_id, row = self._rows[split].get(index, 0)
        rest = {name: value for name, value in row.items() if name not in ("prompt", "answer", "info")}
        prompt = [tidy(m) for m in row["prompt"]] if isinstance(row["prompt"], list) else row["prompt"]
        info = {**row["info"], COLUMNS: rest}
        return make_task(task_id, {**row, "prompt": prompt, "info": info, "task": _label(row)}, None, {})

    def episode(self, task: Task) -> "V0Episode":
        return V0Episode(self, task)

    async def score_group(
        self, task: Task, transcripts: list[Transcript], scores: list[Score]
    ) -> list[Score]:
        member, _ = _route(self.env, _row_of(task))
        return await v0_rubric.score(member.rubric, list(map(v0_rubric.unpack_state, scores)))


class V0Episode(Relay):
    def __init__(self, owner: V0Environment, task: Task) -> None:
        super().__init__(task)
        self._in_group = owner.has_group_rewards
        row = _row_of(task)
        # Verifiers now refuses the plain `task` label that older modules have, and that their rewards read.
        self._label = row.pop("task") if _label(row) else None
        self._env, self._row = _route(owner.env, row)
        self._state: Any = None

    async def play(self) -> Step:
        client = _Client(self)
        self._state = state = await self._env.rollout(self._row, client, "envyard", self._env.sampling_args)
        error = state.get("error")
        if error and (not isinstance(error, vf.ToolError) or isinstance(error.__cause__, vf.InfraError)):
            raise error  # a bad tool call that ends the rollout is the model's doing, and is scored
        messages, _ = await client.to_native_prompt(state.get("completion") or [])
        cut = state.get("stop_condition") == "max_turns_reached" and self._env.max_turns > 1
        return Step(since_last_reply([tidy(m) for m in messages]), terminated=not cut, truncated=cut)

    async def score(self, transcript: Transcript) -> Score:
        await self.wind_up()
        if self._label:
            self._state["task"] = self._label
        if self._in_group:
            return await v0_rubric.hold_for_group(self._env.rubric, self._state)
        return (await v0_rubric.score(self._env.rubric, [self._state]))[0]

    def oracle(self) -> str | None:
        field = getattr(self._env.parser, "answer_field", None)
        if self.task.answer is None:
            return None
        return f"<{field}>{self.task.answer}</{field}>" if field else str(self.task.answer)

    async def close(self) -> None:
        await super().close()
        if self._state is not None:
            await self._env.rubric.cleanup(self._state)


class _Client(OpenAIChatCompletionsClient):
    """Verifiers' own client, up to the point where it would send a request."""

    def __init__(self, relay: Relay) -> None:
        super().__init__(None)
        self._relay = relay

    async def get_native_response(
        self, prompt: list[Message], model: str, sampling_args: Any, tools: Any = None, **_: Any
    ) -> Any:
        reply = await self._relay.ask(prompt, tools)
        if reply is None:
            raise vf.OverlongPromptError
        return ChatCompletion.construct(**write_reply(reply))

    async def raise_from_native_response(self, response: Any) -> None:
        """An empty reply is scored like any other."""

    async def from_native_response(self, response: Any) -> Any:
        parsed = await super().from_native_response(response)
        if parsed.message.content is None and not parsed.message.tool_calls:
            parsed.message.content = ""
        return parsed

    async def close(self) -> None:
        pass


class _Table:
    """A dataset's rows as `vf-eval` reads them: undecoded, and with `info` parsed."""

    def __init__(self, get_dataset: Any) -> None:
        self._dataset = get_dataset().with_format("arrow")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row: dict[str, Any] = self._dataset[index].to_pylist()[0]
        info = row.get("info") or {}
        return row | {"info": json.loads(info) if isinstance(info, str) else info}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))


def _row_of(task: Task) -> dict[str, Any]:
    info = plain(task.info)
    answer = {} if task.answer is None else {"answer": task.answer}
    return {"example_id": 0, **info.pop(COLUMNS, {}), "prompt": task.prompt, "info": info, **answer}


def _label(row: Any) -> str | None:
    task = row.get("task")
    return task if isinstance(task, str) and not task.startswith("{") else None


def _members(env: Any) -> Iterator[Any]:
    if isinstance(env, vf.EnvGroup):
        for member in env.envs:
            yield from _members(member)
    else:
        yield env


def _route(env: Any, row: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The member of an `EnvGroup` that a row belongs to, and the row as that member knows it."""
    while isinstance(env, vf.EnvGroup):
        name, row, _ = env._route_child_input(row)
        env = env.get_env_for_name(name)
    return env, row
