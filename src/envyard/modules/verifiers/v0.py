"""A Verifiers v0 environment as one of ours. Its own rollout loop runs, with us as its model."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from copy import deepcopy
from functools import cache, partial
from typing import Any

import verifiers as vf
from msgspec.structs import replace
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from openai.types.chat import ChatCompletion

from envyard.core.description import Description
from envyard.core.environment import Environment
from envyard.core.types import Reply, Score, Step, Task, Transcript
from envyard.kinds.gateway import open_gateway
from envyard.kinds.relay import RelayEpisode, since_last_reply, tidy
from envyard.kinds.tasks import Rows, make_task
from envyard.modules.verifiers import v0_rubric
from envyard.modules.verifiers.releases import version
from envyard.policies.apis.chat import write_reply
from envyard.policies.tables import sampling_defaults
from envyard.util.errors import UsageError
from envyard.util.messages import Message
from envyard.util.plain import plain

COLUMNS = "verifiers_columns"  # in a task's info: the rest of its row
_LIVE_SERVICES = ("Judge", "Sandbox", "CliAgent", "Browser", "MCP", "OpenEnv")  # in the names of classes
_ROUTES_BY_LABEL = not hasattr(vf.EnvGroup, "_route_child_input")  # up to 0.1.12, `task` is a plain label


class V0Environment(Environment):
    def __init__(self, name: str, env: Any) -> None:
        self.env = env
        members = list(_members(env))
        if not hasattr(vf, "Client") and any(member.message_type != "chat" for member in members):
            raise UsageError(f"{name} completes plain text, which needs verifiers 0.1.11 or later.")
        if any(_scores_itself(member) and member._uses_custom_init_group for member in members):
            raise UsageError(
                f"{name} gives each rollout of a group its own task, in init_group. Use vf-eval."
            )
        rubrics = list({id(r): r for member in members for r in v0_rubric.leaves(member.rubric)}.values())
        for key, rubric in enumerate(rubrics):
            v0_rubric.make_strict(rubric, key)
        self.has_group_rewards = any(map(v0_rubric.needs_group, rubrics)) or any(
            _scores_itself(member) and member.requires_group_rollouts for member in members
        )
        kinds = " ".join(kind.__name__ for part in (*members, *rubrics) for kind in type(part).__mro__)
        if hasattr(env, "deterministic") or any(name in kinds for name in _LIVE_SERVICES):
            self.deterministic = getattr(env, "deterministic", False)
        self.forfeit_reward = getattr(env, "forfeit_reward", None)
        self.cheats = getattr(env, "cheats", ())
        self.pass_threshold = getattr(env, "pass_threshold", 0.5)
        self._sampling_args = sampling_defaults(env.sampling_args)
        # As in Verifiers, the training set stands in for a missing evaluation set.
        sources = {"train": env.get_dataset, "eval": env.get_eval_dataset}
        if env.dataset is None and getattr(env, "dataset_source", None) is None:
            del sources["train"]
        self._rows = {split: Rows(partial(_Table, get), f"the {split} set") for split, get in sources.items()}
        self.splits = tuple(self._rows)
        if type(env) is vf.SingleTurnEnv and not _tools_of(env) and self.size("eval"):
            first = self.task("eval", 0)
            self.single_turn = not {"tool_defs", "oai_tools"} & first.info.keys()
            self.has_oracle = first.answer not in (None, "")

    def _describe(self) -> Description:
        own = {"sampling_args": self._sampling_args, "versions": {"verifiers": vf.__version__}}
        return replace(super()._describe(), oracle_is_a_guess=self.has_oracle, is_foreign=True, **own)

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
        label = None if _label(row) == "default" else _label(row)
        return make_task(task_id, {**row, "prompt": prompt, "info": info, "task": label}, None, {})

    def episode(self, task: Task) -> "V0Episode":
        return (EarlyEpisode if v0_rubric.IS_EARLY else V0Episode)(self, task)

    async def score_group(
        self, task: Task, transcripts: list[Transcript], scores: list[Score]
    ) -> list[Score]:
        member, row = _route(self.env, _row_of(task))
        if not _scores_itself(member):
            return await v0_rubric.score(member.rubric, list(map(v0_rubric.unpack_state, scores)))
        states = [vf.State(score.state) for score in scores]
        await member.harness.score_group([member.taskset.to_task(row)] * len(states), states)
        return list(map(_score_in, states))


class V0Episode(RelayEpisode):
    def __init__(self, owner: V0Environment, task: Task) -> None:
        super().__init__(task)
        self._in_group = owner.has_group_rewards
        row = _row_of(task)
        # Verifiers now refuses the plain `task` label that older modules have, and that their rewards read.
        self._label = row.pop("task") if _label(row) and not _ROUTES_BY_LABEL else None
        self._env, self._row = _route(owner.env, row)
        self._state: Any = None

    async def play(self) -> Step:
        async with _client_for(self) as client:
            completion, cut = await self._roll_out(client, deepcopy(self._env.sampling_args))
        cut = cut and getattr(self._env, "max_turns", 0) != 1
        return Step(since_last_reply([tidy(m) for m in completion]), terminated=not cut, truncated=cut)

    async def _roll_out(self, client: Any, sampling: dict[str, Any]) -> tuple[list[Any], bool]:
        """The completion, and whether the environment's limit on turns ended it."""
        self._state = state = await self._env.rollout(self._row, client, "envyard", sampling)
        if isinstance(error := state.get("error"), dict):  # a `vf.Env` keeps only its description
            raise RuntimeError(error.get("error_chain_repr") or str(error))
        if error and (not isinstance(error, vf.ToolError) or isinstance(error.__cause__, vf.InfraError)):
            raise error  # a bad tool call that ends the rollout is the model's doing, and is scored
        completion = state.get("completion") or []
        if hasattr(client, "to_native_prompt") and not _scores_itself(self._env):
            completion, _ = await client.to_native_prompt(completion)
        return completion, state.get("stop_condition") == "max_turns_reached"

    async def take(self, reply: Reply) -> Step:
        is_empty = not (reply.message.get("content") or reply.message.get("tool_calls"))
        if is_empty and version()[:3] == (0, 1, 10):  # that one takes it for a fault of the server
            reply = replace(reply, message=reply.message | {"content": " "})
        return await super().take(reply)

    async def score(self, transcript: Transcript) -> Score:
        await self.wind_up()
        if _scores_itself(self._env):
            return (
                Score(0.0, state=json.loads(json.dumps(self._state)))
                if self._in_group
                else _score_in(self._state)
            )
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
        if self._state is not None and hasattr(self._env.rubric, "cleanup"):
            await self._env.rubric.cleanup(self._state)


class EarlyEpisode(V0Episode):
    """An episode for releases up to 0.1.7, whose rollouts take a row's parts and give a pair."""

    async def _roll_out(self, client: Any, sampling: dict[str, Any]) -> tuple[list[Message], bool]:
        row = {"answer": "", "task": "default", **self._row}
        parts: dict[str, Any] = {name: row[name] for name in ("prompt", "answer", "task", "info")}
        if tools := _tools_of(self._env):
            parts["info"].setdefault("oai_tools", tools)
        started = {}
        if hasattr(self._env, "init_state"):  # 0.1.6 has the caller make these
            started = {"completion": [], "example_id": self._row["example_id"]}
            started["state"] = await self._env.init_state(**parts, **started)
        completion, state = await self._env.rollout(
            client=client, model="envyard", sampling_args=sampling, **parts, **started
        )
        self._state = parts | {"completion": completion, "state": state}
        return completion, 0 < getattr(self._env, "max_turns", 0) <= state.get("turn", 0)


def _scores_itself(env: Any) -> bool:
    """A `vf.Env` of 0.1.14 has a harness, which scores each rollout as it ends."""
    return hasattr(vf, "Env") and isinstance(env, vf.Env)


def _score_in(state: Any) -> Score:
    return Score(state["reward"] or 0.0, dict(state["metrics"] or {}))


def _tools_of(env: Any) -> Any:
    return getattr(env, "tool_defs", None) or getattr(env, "oai_tools", None)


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
        if _ROUTES_BY_LABEL:
            env = env.get_env_for_task(row["task"])
        else:
            name, row, _ = env._route_child_input(row)
            env = env.get_env_for_name(name)
    return env, row


@asynccontextmanager
async def _client_for(relay: RelayEpisode) -> AsyncIterator[Any]:
    """OpenAI's client on the gateway. From 0.1.11 Verifiers has clients of its own, which need no socket."""
    if hasattr(vf, "Client"):
        yield _direct_client()(relay)
        return
    with open_gateway(lambda model: relay) as (url, key):
        # Plain HTTP on loopback: loading certificates would cost more than the turn.
        async with DefaultAsyncHttpxClient(verify=False, trust_env=False) as http:
            yield AsyncOpenAI(base_url=url, api_key=key, http_client=http, timeout=None, max_retries=0)


@cache
def _direct_client() -> type:
    from verifiers.clients.openai_chat_completions_client import OpenAIChatCompletionsClient

    class DirectClient(OpenAIChatCompletionsClient):
        """Verifiers' own client, up to the point where it would send a request."""

        def __init__(self, relay: RelayEpisode) -> None:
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

    return DirectClient
