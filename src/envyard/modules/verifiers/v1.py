"""A Verifiers v1 taskset as an environment of ours: one agent, on this machine, with no shell."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.runtimes import runtime_is_local
from verifiers.v1.utils import loaders

from envyard.core.environment import Environment
from envyard.core.errors import InfraError, UsageError, refuse_unknown
from envyard.core.plain import digest
from envyard.core.types import Score, Step, Task, Transcript
from envyard.kinds.relay import Relay
from envyard.kinds.tasks import make_task, task_id
from envyard.modules.find import put_on_path
from envyard.modules.verifiers import v1_harness
from envyard.modules.verifiers.v1_endpoint import LoopbackEndpoint


class V1Environment(Environment):
    """`args` are the fields of the taskset's config; those of the environment's go under "env"."""

    def __init__(self, name: str, taskset_id: str, args: Mapping[str, Any]) -> None:
        self.name = name
        self.env = loaders.load_environment(self._on_this_machine(self._config(taskset_id, dict(args))))
        taskset = self.env.taskset
        kind, options = taskset.task_type(), taskset.config.task
        if kind.NEEDS_CONTAINER:
            raise self._refusal(f"a container runtime for {kind.__name__}")
        servers = [*kind.toolsets(options), *taskset.toolsets(taskset.config)]
        for server in servers:
            where = server.config
            if not (getattr(where, "url", None) or getattr(where, "colocated", False)):
                self._check_runtime(where.runtime, f"its tools ({type(server).__name__})")
        if servers:  # each starts as `python -m`, and the module is not installed in its venv
            paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sorted(put_on_path)]
            os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
        if servers or options.judges:
            self.deterministic = False
        self.endpoint = LoopbackEndpoint(self.env)
        self._unread = iter(taskset)
        self._tasks: list[tuple[str, Any]] = []
        self._seen: Counter[str] = Counter()
        self.theirs(0)

    def _config(self, taskset_id: str, args: dict[str, Any]) -> Any:
        fields = loaders.taskset_config_type(taskset_id).model_fields.keys() - {"id"}
        outer = {} if "env" in fields else args.pop("env", {})
        refuse_unknown(args, {*fields, "env"}, f"{self.name} takes no argument")
        try:
            return loaders.resolve_env_config({**outer, "taskset": {**args, "id": taskset_id}})
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise UsageError(f"{self.name}: {'; '.join(faults)}.") from None

    def _on_this_machine(self, config: Any) -> Any:
        """Verifiers' defaults are a shell in a remote sandbox. Unless the module insists, it gets neither."""
        agents = agent_config_fields(config)
        if len(agents) != 1:
            raise self._refusal(f"several agents ({', '.join(agents)})")
        [(role, agent)] = agents.items()
        if agent.runtime != vf.AgentConfig().runtime:
            self._check_runtime(agent.runtime, f"its agent ({role})")
        harness = config.agent_harnesses()[role]
        if harness.id == "null" or (agent.harness is None and harness.id == "bash"):
            ours = loaders.harness_config_type(v1_harness.ID)
            harness = ours(**harness.model_dump(include={"tool_timeout"}), id=v1_harness.ID)
        kind = loaders.harness_class(harness.id)
        if kind.NEEDS_CONTAINER or kind.EXECUTES_CODE:
            raise self._refusal(f'a container runtime for the harness "{harness.id}", which runs code')
        local = {"harness": harness, "runtime": vf.SubprocessConfig(), "model": None, "client": None}
        return config.model_copy(update={role: agent.model_copy(update=local)})

    def _check_runtime(self, runtime: Any, user: str) -> None:
        if runtime.type != "subprocess" or not runtime_is_local(runtime):
            raise self._refusal(f'the container runtime "{runtime.type}" for {user}')

    def _refusal(self, need: str) -> UsageError:
        return UsageError(f"{self.name} needs {need}, which envyard cannot give it. Run it with vf-eval.")

    def theirs(self, index: int | None) -> Any:
        """The taskset's own task, or None past the end. For None, it reads them all."""
        while index is None or len(self._tasks) <= index:
            task = next(self._unread, None)
            if task is None:
                return None
            if task.data.image or task.NEEDS_CONTAINER:
                image = f' (the image "{task.data.image}")' if task.data.image else ""
                raise self._refusal(f"a container runtime for task {task.data.idx}{image}")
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


class V1Episode(Relay):
    def __init__(self, owner: V1Environment, task: Task) -> None:
        super().__init__(task)
        self._owner = owner
        self._trace: Any = None

    async def play(self) -> Step:
        owner = self._owner
        async with owner.endpoint.context_for(self) as model:
            played = await owner.env.run_episode(owner.same_as(self.task), model)
        errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
        if not played.ok:
            raise InfraError("; ".join(dict.fromkeys(f"{error.type}: {error.message}" for error in errors)))
        if len(played.traces) > 1:
            raise UsageError(f"{owner.name} runs several agents on a task, and an envyard episode has one.")
        [self._trace] = played.traces
        reason = self._trace.stop_condition or ""
        if self._trace.is_timeout:  # Verifiers would count the rewards so far, though the endpoint was slow
            raise InfraError(f"The rollout ended in a {reason}.")
        cut = reason.startswith("max_")
        return Step(terminated=not cut, truncated=cut)

    async def score(self, transcript: Transcript) -> Score:
        await self.wind_up()
        trace = self._trace
        metrics = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
        return Score(trace.reward, metrics | {k: v for k, v in trace.metrics.items() if v is not None})
