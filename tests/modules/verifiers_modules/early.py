# /// script
# dependencies = ["verifiers>=0.1.4"]
# ///
"""A module of several turns with a tool, as they were written up to verifiers 0.1.7."""

import verifiers as vf
from datasets import Dataset


class SecondTry(vf.MultiTurnEnv):
    async def is_completed(self, messages, state, **kwargs):
        is_right = state["responses"] and messages[-1]["content"] == state["answer"]
        return is_right or await super().is_completed(messages, state)

    async def env_response(self, messages, state, **kwargs):
        return [{"role": "user", "content": "No."}], state


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def right(completion, answer):
    last = completion[-1]
    return (
        1 / 0 if last["content"] == "break" else float(isinstance(last, dict) and last["content"] == answer)
    )


def turns(state):
    return state["turn"]


def load_environment():
    def rows():
        return Dataset.from_list([{"question": str(i), "answer": str(2 * i)} for i in range(3)])

    talk = SecondTry(dataset=rows(), rubric=vf.Rubric([right, turns], [1, -0.25]), max_turns=3)
    tools = vf.ToolEnv(dataset=rows(), rubric=vf.Rubric([right]), tools=[double], max_turns=4)
    return vf.EnvGroup([talk, tools], ["talk", "tools"], sampling_args={"stop": ["END"], "max_tokens": 99})
