from random import Random
from typing import Any

import envyard as ey


class Again(ey.MultiTurnEnv):
    def env_response(self, messages: list[ey.Message], state: dict[str, Any]) -> str:
        return "Again."


def generate(rng: Random, difficulty: int) -> dict[str, str]:
    number = rng.randrange(10**6)
    return {"question": f"What is {number} + {number}?", "answer": str(2 * number)}


def correct(reply: str, answer: str) -> float:
    return float(reply == answer)


def load_environment(turns: int) -> ey.Environment:
    if turns == 1:
        return ey.SingleTurnEnv(generate=generate, rubric=ey.Rubric([correct]))
    return Again(generate=generate, rubric=ey.Rubric([correct]), max_turns=turns)
