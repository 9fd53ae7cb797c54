from typing import Any

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import generate, user_message


@task
def sums(count: int, turns: int) -> Any:
    samples = [Sample(input=f"What is {i} + {i}?", target=str(2 * i)) for i in range(count)]
    again = [step for _ in range(turns - 1) for step in (user_message("Again."), generate())]
    return Task(dataset=samples, solver=[generate(), *again], scorer=match())
