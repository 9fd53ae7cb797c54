from typing import Any

import verifiers as vf
from datasets import Dataset


class Again(vf.MultiTurnEnv):
    async def env_response(self, messages: Any, state: Any, **kwargs: Any) -> list[Any]:
        return [vf.UserMessage(content="Again.")]


def correct(completion: Any, answer: str) -> float:
    return float(completion[-1].content == answer)


def load_environment(count: int, turns: int) -> Any:
    rows = Dataset.from_list(
        [{"question": f"What is {i} + {i}?", "answer": str(2 * i)} for i in range(count)]
    )
    if turns == 1:
        return vf.SingleTurnEnv(eval_dataset=rows, rubric=vf.Rubric(funcs=[correct]))
    return Again(eval_dataset=rows, rubric=vf.Rubric(funcs=[correct]), max_turns=turns)
