"""The trivial environment, as a module: it repeats each reply, and pays 1 at the end."""

from typing import Any

import envyard as ey


class Echo(ey.MultiTurnEnv):
    def env_response(self, messages: list[ey.Message], state: dict[str, Any]) -> str:
        return str(messages[-1]["content"])


def load_environment(turns: int) -> ey.Environment:
    rows = [{"question": f"Task {index}"} for index in range(20_000)]
    rubric = ey.Rubric({"one": lambda reply: 1.0})
    return ey.SingleTurnEnv(rows, rubric) if turns == 1 else Echo(rows, rubric, max_turns=turns)
