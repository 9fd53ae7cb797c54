"""One small environment of each kind, with ways for a reply to break it."""

import os
import time
from pathlib import Path

import envyard as ey

ROWS = [{"question": f"Question {i}", "answer": f"SECRET{i}", "info": {"hint": "SECRET"}} for i in range(4)]


def misbehave(reply, answer):
    if reply == "crash":
        os._exit(3)
    if reply == "raise" or (reply == "flaky" and not Path("flaked").exists()):
        Path("flaked").touch()
        raise KeyError(answer)
    if reply == "slow":
        time.sleep(2.5)


def correct(reply, answer, is_truncated):
    misbehave(reply, answer)
    score = 1.0 if reply == answer else -0.5 if is_truncated else 0.25
    return {"score": score, "length": len(reply), "wanted": answer}


class Counting(ey.MultiTurnEnv):
    def env_response(self, messages, state):
        said = messages[-1]["content"]
        misbehave(said, state["answer"])
        state["done"] = said == "stop"
        text = f"It was {state['answer']}." if state["done"] else f"You said {said}."
        return ey.Step([{"role": "user", "content": text}], reward=0.125)

    def cleanup(self, state):
        with open("closed", "a") as file:
            file.write("closed\n")


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def load_environment(kind: str = "single", api_key: str = ""):
    def turns(completion):
        return sum(message["role"] == "assistant" for message in completion)

    def results(completion):
        return sum(int(message["content"]) for message in completion if message["role"] == "tool")

    def generate(rng, difficulty):
        return {"question": f"Say {difficulty}. ({rng.random()})", "answer": str(difficulty)}

    odd = [{"question": "?", "info": {1: (2, float("inf"))}}]
    return {
        "single": lambda: ey.SingleTurnEnv(
            ROWS, ey.Rubric([correct]), eval_dataset=ROWS[:1:-1], forfeit_reward=-1
        ),
        "multi": lambda: Counting(ROWS, ey.Rubric([turns]), max_turns=3, forfeit_reward=-2),
        "tools": lambda: ey.ToolEnv(ROWS, ey.Rubric([results]), tools=[add], max_turns=2),
        "levels": lambda: ey.SingleTurnEnv(generate=generate, rubric=ey.Rubric([correct])),
        "group": lambda: ey.SingleTurnEnv(ROWS, ey.Rubric([lambda replies: [0.0] * len(replies)])),
        "odd": lambda: ey.SingleTurnEnv(odd, ey.Rubric([lambda info: info[1][0] + len(api_key)])),
    }[kind]()
