"""A Verifiers v1 taskset as an environment of ours: one agent, with a workspace if it needs a shell."""

import asyncio
import inspect
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import chain
from secrets import token_hex
from statistics import fmean
from typing import Any

import verifiers
import verifiers.v1 as vf
from msgspec.structs import replace
from pydantic import ValidationError
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.utils import loaders
from verifiers.v1.utils.compile import resolve_runtime_config

from envyard.core.description import Description
from envyard.core.environment import Environment
from envyard.core.types import Score, Step, Task, Transcript
from envyard.kinds.gateway import open_gateway
from envyard.kinds.relay import RelayEpisode
from envyard.kinds.tasks import make_task, task_id
from envyard.modules.find import put_on_path
from envyard.modules.verifiers import v1_harness, v1_workspace
from envyard.policies.tables import sampling_defaults
from envyard.util.errors import InfraError, UsageError, refuse_unknown
from envyard.util.plain import digest

_SPEAKS_OF_A_SHELL = re.compile(r"\b(bash|shell|terminal|sandbox|command[- ]line|working directory)\b", re.I)


class V1Environment(Environment):
    """`args` are the fields of the taskset's config; those of the environment's go under "env"."""

    def __init__(self, name: str, taskset_id: str, args: Mapping[str, Any]) -> None:
        self.name = name
        config = self._config(taskset_id, dict(args))
        taskset = loaders.load_taskset(config.taskset)
        self._unread = iter(taskset)
        first = next(self._unread, None)
        self._unread = chain([first] if first else [], self._unread)
        self.env = loaders.load_environment(self._on_this_machine(config, first))
        self.env.taskset = taskset  # the one whose tasks are being read
        kind, options = taskset.task_type(), taskset.config.task
        servers = [*kind.toolsets(options), *taskset.toolsets(taskset.config)]
        for server in servers:
            where, tools = server.config, f"its tools ({type(server).__name__})"
            if getattr(where, "colocated", False):
                if self._runtime.type != "subprocess":
                    raise self._refusal(f"{tools} inside the agent's container")
            elif not getattr(where, "url", None) and where.runtime.type != "subprocess":
                raise self._refusal(f'the container runtime "{where.runtime.type}" for {tools}')
        if servers:  # each starts as `python -m`, and the module is not installed in its venv
            paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sorted(put_on_path)]
            os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
        if servers or options.judges:
            self.deterministic = False
        self.endpoint = _Endpoint(self.env)
        self._tasks: list[tuple[str, Any]] = []
        self._seen: Counter[str] = Counter()
        self.theirs(0)

    def _describe(self) -> Description:
        own = {"sampling_args": self._sampling_args, "versions": {"verifiers": verifiers.__version__}}
        return replace(super()._describe(), is_foreign=True, **own)

    def _config(self, taskset_id: str, args: dict[str, Any]) -> Any:
        fields = loaders.taskset_config_type(taskset_id).model_fields.keys() - {"id"}
        outer = {} if "env" in fields else args.pop("env", {})
        refuse_unknown(args, {*fields, "env"}, f"{self.name} takes no argument")
        try:
            return loaders.resolve_env_config({**outer, "taskset": {**args, "id": taskset_id}})
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise UsageError(f"{self.name}: {'; '.join(faults)}.") from None

    def _on_this_machine(self, config: Any, first: Any) -> Any:
        """Verifiers' default is a shell in a remote sandbox. A taskset that needs one gets a workspace."""
        agents = agent_config_fields(config)
        if len(agents) != 1:
            raise self._refusal(f"several agents ({', '.join(agents)})")
        [(role, agent)] = agents.items()
        harness = config.agent_harnesses()[role]
        if harness.id not in ("null", "bash") or getattr(harness, "search", False):
            kind = loaders.harness_class(harness.id)
            if kind.NEEDS_CONTAINER or kind.EXECUTES_CODE:
                raise self._refusal(f'the harness "{harness.id}" in a container with a network')
        is_chosen = agent.runtime != vf.AgentConfig().runtime
        needs_a_box = agent.runtime.type != "subprocess" if is_chosen else first and _uses_its_runtime(first)
        has_shell = harness.id == "bash" and bool(agent.harness or needs_a_box or _asks_for_a_shell(first))
        if harness.id == "bash" and not has_shell:
            warnings.warn(
                f"{self.name} shows no need of a shell, so it plays without the one that vf-eval gives. "
                f"""To give it one: -a '{{"env": {{"{role}": {{"harness": {{"id": "bash"}}}}}}}}'.""",
                stacklevel=1,
            )
        if harness.id in ("null", "bash"):
            harness = v1_harness.config_like(harness, has_shell)
        self._runtime = (
            v1_workspace.config_like(agent.runtime) if needs_a_box or has_shell else vf.SubprocessConfig()
        )
        self._sampling_args = sampling_defaults(
            agent.sampling.model_dump(exclude_unset=True) if agent.sampling else {}
        )
        local = {"harness": harness, "runtime": self._runtime, "model": None, "client": None}
        return config.model_copy(update={role: agent.model_copy(update=local)})

    def _check(self, task: Any) -> None:
        """Refuse a task that its agent's runtime cannot hold."""
        if self._runtime.type == "subprocess":
            lack = (
                "a container, though the first task needs none"
                if task.data.image or task.NEEDS_CONTAINER
                else None
            )
        else:
            lack = v1_workspace.lacks(resolve_runtime_config(self._runtime, task), task.data.agent_user)
        if lack:
            raise self._refusal(f"{lack} for task {task.data.idx}")

    def _refusal(self, need: str) -> UsageError:
        return UsageError(f"{self.name} needs {need}, which envyard cannot give it. Run it with vf-eval.")

    def theirs(self, index: int | None) -> Any:
        """The taskset's own task, or None past the end. For None, it reads them all."""
        while index is None or len(self._tasks) <= index:
            task = next(self._unread, None)
            if task is None:
                return None
            self._check(task)
            problem = digest(task.data.model_dump(mode="json", exclude={"idx", "system_prompt"}))
            self._tasks.append((task_id(problem, self._seen), task))
        return self._tasks[index][1]

    def same_as(self, task: Task) -> Any:
        """The taskset's own task for one of ours, which another process may have made."""
        theirs = self.theirs(index := task.info["idx"])
        if theirs is None or not task.id.endswith(self._tasks[index][0]):  # a mix puts a label before it
            raise InfraError(
                f"Task {index} of {self.name} is not the same in every process. Seed the taskset, or pass "
                "--workers 1."
            )
        return theirs

    def size(self, split: str) -> int | None:
        if not self.env.taskset.bounded:
            return None
        self.theirs(None)
        return len(self._tasks)

    def task(self, split: str, index: int, difficulty: int | None = None) -> Task:
        if index < 0 or (task := self.theirs(index)) is None:
            raise IndexError(f"{self.name} has no task {index}.")
        prompt = task.data.prompt
        info = task.data.model_dump(mode="json", exclude_defaults=True, exclude={"prompt", "system_prompt"})
        row = {
            "prompt": list(map(message_to_wire, prompt)) if isinstance(prompt, list) else prompt,
            "answer": info.pop("answer", None),
            "info": info | {"idx": index},
        }
        return make_task(self._tasks[index][0], row, task.data.system_prompt, {})

    def episode(self, task: Task) -> "V1Episode":
        return V1Episode(self, task)


def _uses_its_runtime(task: Any) -> bool:
    own = (kind for kind in type(task).__mro__ if kind not in vf.Task.__mro__)
    hooks = (hook for kind in own for hook in vars(kind).values() if inspect.isfunction(hook))
    asks = any("runtime" in inspect.signature(hook).parameters for hook in hooks)
    return bool(asks or task.NEEDS_CONTAINER or task.data.image or task.data.workdir)


def _asks_for_a_shell(task: Any) -> bool:
    return bool(task and _SPEAKS_OF_A_SHELL.search(f"{task.data.system_prompt} {task.data.prompt_text}"))


class V1Episode(RelayEpisode):
    def __init__(self, owner: V1Environment, task: Task) -> None:
        super().__init__(task)
        self._owner = owner
        self._traces: list[Any] = []

    async def play(self) -> Step:
        owner = self._owner
        async with owner.endpoint.context_for(self) as model:
            played = await owner.env.run_episode(owner.same_as(self.task), model)
        errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
        if not played.ok:
            raise InfraError("; ".join(dict.fromkeys(f"{error.type}: {error.message}" for error in errors)))
        self._traces = played.traces
        for trace in self._traces:
            if trace.is_timeout:  # Verifiers would count the rewards so far, though the endpoint was slow
                raise InfraError(f"The rollout ended in a {trace.stop_condition}.")
        cut = any((trace.stop_condition or "").startswith("max_") for trace in self._traces)
        return Step(terminated=not cut, truncated=cut)

    async def score(self, transcript: Transcript) -> Score:
        """Score the episode. If the agent ran several times, each figure is the mean of its runs."""
        await self.wind_up()
        figures = defaultdict[str, list[float]](list)
        for trace in self._traces:
            rewards = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
            for name, value in (rewards | trace.metrics).items():
                figures[name] += [] if value is None else [value]
        metrics = {name: fmean(values) for name, values in figures.items() if values}
        return Score(fmean(trace.reward for trace in self._traces), metrics)


class _Endpoint:
    """One gateway for all rollouts, as Verifiers keeps a client for each. The model's name says who asks.

    It stays up, with the environment's own servers, while any episode is being played.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._relays: dict[str, RelayEpisode] = {}
        self._lock = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._client: Any = None

    @asynccontextmanager
    async def context_for(self, relay: RelayEpisode) -> AsyncIterator[Any]:
        """Gives the `ModelContext` whose requests go to this episode."""
        name = token_hex(16)
        self._relays[name] = relay
        try:
            async with self._lock:
                self._client = self._client or await self._start()
            yield ModelContext(model=name, client=self._client)
        finally:
            del self._relays[name]
            async with self._lock:
                if not self._relays:
                    self._client = None
                    await self._stack.aclose()

    async def _start(self) -> Any:
        url, key = self._stack.enter_context(open_gateway(self._relays.get))
        await self._stack.enter_async_context(self._env.serving())
        return EvalClientConfig(base_url=url, api_key_var="ENVYARD_NO_KEY", headers={"x-api-key": key})
