"""python -m benchmarks.terminal.agents: published agents solve a task in a workspace, with a scripted model.

A workspace has only loopback, so nothing that they would send elsewhere leaves it.
"""

import json
import sys
from typing import Any

import envyard as ey
from benchmarks.common import peer_bin, table

SOLUTION = "git add plan.txt; git commit -m 'Add the plan'"  # of the first bundled task for training
MINI = "MSWEA_CONFIGURED=1 MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True {bin}/mini"
TOOL = """
import os, subprocess
@decorate
def bash(command: str) -> str:
    "Run a command."
    return subprocess.getoutput(command) or "(nothing)"
"""
OPENAI = f"""from agents import Agent, Runner, function_tool as decorate{TOOL}
Runner.run_sync(Agent(name="worker", tools=[bash]), os.environ["ENVYARD_PROMPT"])"""
ANTHROPIC = f"""from anthropic import Anthropic, beta_tool as decorate{TOOL}
asked = [{{"role": "user", "content": os.environ["ENVYARD_PROMPT"]}}]
run = Anthropic().beta.messages.tool_runner
run(model="any", max_tokens=99, tools=[bash], messages=asked).until_done()"""
AGENTS = {
    "mini-swe-agent": MINI + ' -y --exit-immediately -m openai/any -t "$ENVYARD_PROMPT"',
    "openai-agents": f"OPENAI_AGENTS_DISABLE_TRACING=1 {{bin}}/python - <<'END'\n{OPENAI}\nEND",
    "anthropic": f"{{bin}}/python - <<'END'\n{ANTHROPIC}\nEND",
}


def model(messages: list[ey.Message]) -> Any:
    has_acted, ending = messages[-1]["role"] == "tool", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    if has_acted and ending not in json.dumps(messages):
        return "Done."
    arguments = json.dumps({"command": ending if has_acted else SOLUTION})
    return {"role": "assistant", "tool_calls": [{"name": "bash", "arguments": arguments}]}


def row(name: str, command: str) -> list[object]:
    folder = peer_bin(name)
    arguments = {
        "agent": command.replace("{bin}", str(folder)),
        "visible": [str(folder.parent), sys.base_prefix],
    }
    [played] = ey.evaluate(
        "terminal-tasks", model, env_args=arguments, split="train", num_examples=1, save=False, progress=False
    ).rollouts
    rewrites = sum(bool(turn.context) for turn in played.turns)
    return [
        name,
        played.reward,
        len(played.turns),
        rewrites,
        played.error or played.notes.get("agent_failed", ""),
    ]


rows = [row(*each) for each in AGENTS.items()]
print(table(["Agent", "Reward", "Turns", "Rewritten histories", "Failure"], rows))
