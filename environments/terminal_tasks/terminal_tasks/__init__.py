"""Tasks for a shell, in Harbor's format, graded where the agent cannot tamper with it."""

import asyncio
import math
from pathlib import Path
from time import monotonic
from typing import Any

import envyard as ey
from terminal_tasks.bundled import write_bundled
from terminal_tasks.check import VERIFIERS, Checker, check_all
from terminal_tasks.folder import Options, TaskFolder, cache, find_tasks
from terminal_tasks.trial import Trial

SYSTEM_PROMPT = (
    "Do the task in a Linux shell, with the bash tool. When it is done, reply without a tool call."
)
TURNS = {"isolated": 30, "shared": 1000}  # for a step. Harbor sets no limit, and `shared` is to be like it.
COMMAND_SECONDS = 120  # where the task sets no limit

State = dict[str, Any]


async def bash(command: str, state: State) -> str:
    """Run a command in a lasting shell, and get its output."""
    if (left := state["timeout"]) <= 0:
        return "The time is up."
    trial: Trial = state["trial"]
    limit = state["command_seconds"] or (COMMAND_SECONDS if left == math.inf else left)
    is_the_solution = "/solution/solve.sh" in command and command == trial.task.solving(trial.step)
    began, seconds = monotonic(), min(left, 3600 if is_the_solution else limit)
    with ey.untimed():
        done = await trial.box.run(command, timeout=seconds)
    state["timeout"] -= monotonic() - began
    state["done"] = state["timeout"] <= 0
    ending = f"stopped after {seconds:.0f} s" if done.timed_out else f"exit code {done.exit_code}"
    return "\n".join(filter(None, [done.stdout.rstrip("\n"), done.stderr.rstrip("\n"), f"[{ending}]"]))


async def tests(state: State) -> dict[str, Any]:
    trial: Trial = state["trial"]
    with ey.untimed():
        return await trial.score()


def oracle(messages: list[ey.Message], state: State) -> ey.Message | str | None:
    trial: Trial = state["trial"]
    if not (command := trial.task.solving(trial.step)):
        return None
    call = {"name": "bash", "arguments": {"command": command}}
    return "Done." if messages[-1]["role"] == "tool" else {"role": "assistant", "tool_calls": [call]}


class InAWorkspace:
    """The hooks of both kinds of environment."""

    checkers: dict[str, Checker]
    command_seconds: float | None
    turns: int

    async def setup_state(self, state: State) -> None:
        with ey.untimed():
            trial = state["trial"] = await self.checkers[state["info"]["digest"]].start_trial()
        state["workspace"], state["timeout"] = trial.box, trial.step.agent_seconds
        state["command_seconds"], state["turns"] = self.command_seconds, 0

    async def next_prompt(self, state: State) -> str | None:
        """Grade a step that is not the last, and give the instruction of the next."""
        trial: Trial = state["trial"]
        with ey.untimed():
            if trial.step is trial.task.steps[-1] or not await trial.advance():
                return None
        state["timeout"], state["turns"], state["done"] = trial.step.agent_seconds, 0, False
        return trial.step.instruction

    async def cleanup(self, state: State) -> None:
        if "workspace" in state:
            await state["workspace"].close()


class WithBash(InAWorkspace, ey.ToolEnv):
    async def env_response(self, messages: list[ey.Message], state: State) -> ey.Step:  # type: ignore[override]
        """As in Harbor, each step begins a new conversation."""
        added = await super().env_response(messages, state)
        state["turns"] += 1
        is_out_of_turns = state["turns"] >= self.turns and not state.get("done")
        if (state.get("done") or is_out_of_turns) and (instruction := await self.next_prompt(state)):
            state["step_began"], is_out_of_turns = len(messages) + len(added), False
            added.append({"role": "user", "content": instruction})
        system = [each for each in messages[:1] if each["role"] == "system"]
        context = system + [*messages, *added][state["step_began"] :] if "step_began" in state else None
        return ey.Step(added, truncated=is_out_of_turns, context=context)


class WithAgent(InAWorkspace, ey.AgentEnv):
    pass


@ey.entry_point
def load_environment(
    path: str | None = None,
    verifier: str = "isolated",
    network: bool | str = False,
    agent: str | None = None,
    visible: list[str] | None = None,
    pass_env: list[str] | None = None,
    max_turns: int | None = None,
    command_seconds: float | None = None,
    system_prompt: str | None = SYSTEM_PROMPT,
) -> ey.Environment:
    if verifier not in VERIFIERS:
        raise ey.UsageError.unknown("verifier", verifier, VERIFIERS)
    if network not in (False, True, "tests"):
        raise ey.UsageError.unknown("network", str(network), ("false", "true", "tests"))
    folder = Path(path).expanduser().absolute() if path else write_bundled()
    shown = [str(Path(each).expanduser().absolute()) for each in visible or ()]
    options = Options(
        "tests" if network == "tests" else bool(network), shown, pass_env or [], [folder, cache()]
    )
    splits = find_tasks(folder)
    tasks = {each: TaskFolder(each, options) for each in dict.fromkeys([*splits["train"], *splits["eval"]])}
    train, held_out = (
        [
            {"question": task.instruction, "info": {"name": task.name, "digest": task.digest}}
            for task in map(tasks.__getitem__, splits[split])
        ]
        for split in ("train", "eval")
    )
    turns = TURNS[verifier] if max_turns is None else max_turns
    most_steps = max(1, *(len(task.steps) for task in tasks.values()))
    shared: dict[str, Any] = {
        "eval_dataset": held_out,
        "max_turns": turns * most_steps,
        "forfeit_reward": 0.0,
    }
    env: WithAgent | WithBash
    if agent:
        env = WithAgent(train, ey.Rubric([tests]), agent, **shared)
    else:
        env = WithBash(
            train, ey.Rubric([tests]), [bash], system_prompt=system_prompt, oracle=oracle, **shared
        )
    env.checkers = {task.digest: Checker(task, verifier) for task in tasks.values()}
    env.command_seconds, env.turns = command_seconds, turns
    return env


def setup_environment(jobs: int = 4, **args: Any) -> None:
    """Build every task's image and check its solution, `jobs` at a time. `args` are the run's."""
    if jobs < 1:
        raise ey.UsageError(f"jobs must be at least 1, but is {jobs}.")
    env = ey.load(__file__, **args)
    assert isinstance(env, InAWorkspace)
    asyncio.run(check_all(list(env.checkers.values()), jobs))
