"""Tasks for a shell, in Harbor's format, graded where the agent cannot tamper with it."""

from pathlib import Path
from time import monotonic
from typing import Any

import envyard as ey
from terminal_tasks.bundled import write_bundled
from terminal_tasks.folder import Options, TaskFolder, find_tasks
from terminal_tasks.grading import VERIFIERS, Grader

SYSTEM_PROMPT = (
    "Do the task in a Linux shell, with the bash tool. When it is done, reply without a tool call."
)

State = dict[str, Any]


async def bash(command: str, state: State) -> str:
    """Run a command in a lasting shell, and get its output."""
    if state["timeout"] <= 0:
        return "The time is up."
    began, seconds = monotonic(), min(state["timeout"], state["command_seconds"])
    done = await state["workspace"].run(command, timeout=seconds)
    state["timeout"] -= monotonic() - began
    state["done"] = state["timeout"] <= 0
    ending = f"stopped after {seconds:.0f} s" if done.timed_out else f"exit code {done.exit_code}"
    return "\n".join(filter(None, [done.stdout.rstrip("\n"), done.stderr.rstrip("\n"), f"[{ending}]"]))


async def tests(state: State) -> dict[str, Any]:
    grader: Grader = state["grader"]
    return await grader.grade(state["workspace"])


def oracle(messages: list[ey.Message], state: State) -> ey.Message | str | None:
    if not (command := state["grader"].task.solving()):
        return None
    call = {"name": "bash", "arguments": {"command": command}}
    return "Done." if messages[-1]["role"] == "tool" else {"role": "assistant", "tool_calls": [call]}


class InAWorkspace:
    """The hooks of both kinds of environment."""

    graders: dict[str, Grader]
    command_seconds: float

    async def setup_state(self, state: State) -> None:
        grader = state["grader"] = self.graders[state["info"]["digest"]]
        await grader.prepare()
        state["timeout"], state["command_seconds"] = grader.task.agent_seconds, self.command_seconds
        state["workspace"] = await grader.task.start()

    async def cleanup(self, state: State) -> None:
        if "workspace" in state:
            await state["workspace"].close()


class WithBash(InAWorkspace, ey.ToolEnv):
    deterministic = False


class WithAgent(InAWorkspace, ey.AgentEnv):
    pass


@ey.entry_point
def load_environment(
    path: str | None = None,
    verifier: str = "isolated",
    network: bool = False,
    agent: str | None = None,
    visible: list[str] | None = None,
    pass_env: list[str] | None = None,
    max_turns: int = 30,
    command_seconds: float = 120,
    system_prompt: str | None = SYSTEM_PROMPT,
) -> ey.Environment:
    if verifier not in VERIFIERS:
        raise ey.UsageError.unknown("verifier", verifier, VERIFIERS)
    options = Options(
        network, [str(Path(each).expanduser().absolute()) for each in visible or ()], pass_env or []
    )
    splits = find_tasks(Path(path).expanduser() if path else write_bundled())
    tasks = {split: [TaskFolder(folder, options) for folder in folders] for split, folders in splits.items()}
    train, held_out = (
        [
            {"question": task.instruction, "info": {"name": task.name, "digest": task.digest}}
            for task in tasks[split]
        ]
        for split in ("train", "eval")
    )
    shared: dict[str, Any] = {"eval_dataset": held_out, "max_turns": max_turns, "forfeit_reward": 0.0}
    env: WithAgent | WithBash
    if agent:
        env = WithAgent(train, ey.Rubric([tests]), agent, **shared)
    else:
        env = WithBash(
            train, ey.Rubric([tests]), [bash], system_prompt=system_prompt, oracle=oracle, **shared
        )
    env.graders = {task.digest: Grader(task, verifier) for each in tasks.values() for task in each}
    env.command_seconds = command_seconds
    return env
