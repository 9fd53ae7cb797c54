"""One environment of each v0 kind, written for Verifiers alone."""

import random
import threading

import verifiers as vf
from datasets import Dataset


def rows(**more):
    return Dataset.from_list([{"question": str(i), "answer": str(2 * i), **more} for i in range(3)])


def correct(completion, answer, parser):
    return float(parser.parse_answer(completion) == answer)


def single():
    def was_cut(state):
        return state["is_truncated"]

    def extra_column(bonus, info):
        return bonus + info["depth"]

    parser = vf.XMLParser(["answer"])
    rubric = vf.Rubric([correct, was_cut, extra_column], [1, -0.25, 0], parser)
    dataset = rows(bonus=0.5, info='{"depth": 2}')
    return vf.SingleTurnEnv(dataset=dataset, system_prompt="Double it.", parser=parser, rubric=rubric)


class Guess(vf.MultiTurnEnv):
    async def setup_state(self, state):
        state["wrong"], state["lock"] = set(), threading.Lock()
        return state

    async def env_response(self, messages, state, **kwargs):
        if messages[-1].content == state["answer"]:
            state["final_env_response"] = [vf.UserMessage(content="Yes.")]
            return state["final_env_response"]
        state["wrong"].add(messages[-1].content)
        return [{"role": "user", "content": "No."}]


def mistakes(state):
    with state["lock"]:
        return len(state["wrong"])


def multi():
    return Guess(dataset=rows(), rubric=vf.Rubric([mistakes], [-0.5]), max_turns=4)


def group():
    def longest(states) -> list[float]:
        return [len(state["wrong"]) + 10 * len(states) for state in states]

    class Headcount(vf.RubricGroup):
        async def score_group(self, states):
            await super().score_group(states)
            for state in states:
                state["reward"] *= len(states)

    rubrics = [vf.Rubric([mistakes, longest], [-0.5, 2]), Headcount([vf.Rubric([correct])])]
    return Guess(dataset=rows(), rubric=vf.RubricGroup(rubrics), max_turns=4)


def halve(number: int) -> str:
    """Halve a number."""
    return str(number // 2)


def tool():
    return vf.ToolEnv(dataset=rows(), tools=[halve], rubric=vf.Rubric([correct]), max_turns=3)


def deposit(number: int, bank: list) -> str:
    """Pay in a number."""
    bank.append(number)
    return f"Balance: {sum(bank)}"


class Bank(vf.StatefulToolEnv):
    def update_tool_args(self, tool_name, tool_args, messages, state, **kwargs):
        return {**tool_args, "bank": state.setdefault("bank", [])}


def stateful():
    def balance(state):
        return sum(state["bank"])

    env = Bank(dataset=rows(), rubric=vf.Rubric([balance]), max_turns=4)
    env.add_tool(deposit, args_to_skip=["bank"])
    return env


def together():
    """All but the group reward, as one dataset."""
    return vf.EnvGroup([single(), multi(), tool(), stateful()], ["single", "multi", "tool", "stateful"])


class Forgetful(Guess):
    async def get_prompt_messages(self, state):
        if state["answer"] == "2":
            raise vf.InfraError("the sandbox is down")
        return [vf.UserMessage(content=f"{len(state['trajectory'])} {random.random()}")]


def awkward():
    def fragile(answer, task):
        return 1 / (4 - int(answer)) + (task == "old-label")

    return Forgetful(eval_dataset=rows(task="old-label"), rubric=vf.Rubric([fragile]), max_turns=2)


def load_environment(kind: str = "single"):
    return globals()[kind]()
