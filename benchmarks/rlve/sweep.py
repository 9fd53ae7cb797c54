"""One task of each environment, answered rightly, emptily and nearly rightly."""

import json
import re
import subprocess
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import envyard as ey
from envyard.modules.find import find
from envyard.modules.venvs import interpreter_for


class Result(NamedTuple):
    name: str
    parameters: list[str]
    generated: bool
    replaced: int = 0
    oracle: float | None = None  # its accuracy, where there is a reference
    empty: float | None = None
    same_as_direct: bool = False


def _near_miss(answer: str | None) -> str:
    changed = re.sub(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 1) % 10), answer or "0 1")
    return f"So: <answer>{changed}</answer>"


def sweep(environments: str | list[str], count: int, difficulty: int) -> Iterator[Result]:
    def run(model: Any, size: int) -> list[ey.Rollout]:
        arguments = {"environments": environments, "difficulty": difficulty}
        return ey.evaluate(
            "rlve",
            model,
            env_args=arguments,
            num_examples=count,
            rollouts_per_example=size,
            save=False,
            progress=False,
        ).rollouts

    played = run("oracle", 1)
    scripts = {r.prompt[-1]["content"]: ["", _near_miss(r.answer)] for r in played if r.prompt}
    others = run(lambda messages: (scripts.get(messages[-1]["content"]) or [""]).pop(0), 2)
    groups = [[played[i], *group] for i, group in groupby(others, lambda rollout: rollout.example_id)]
    made = [[r for r in group if r.reward is not None] for group in groups if group[0].prompt]
    cases = [[group[0].info, [r.completion[0]["content"] for r in group]] for group in made]
    command = [interpreter_for(find("rlve")), "-P", str(Path(__file__).with_name("direct.py"))]
    direct = subprocess.run(command, input=json.dumps(cases), stdout=subprocess.PIPE, text=True, check=True)
    for group, (question, verdicts) in zip(made, json.loads(direct.stdout), strict=True):
        first = group[0]
        same = all(r.metrics[key] == v[key] for r, v in zip(group, verdicts, strict=True) for key in v)
        yield Result(
            first.info["environment"],
            list(first.info["parameters"]),
            generated=True,
            replaced=first.info["replaced"],
            oracle=None if first.answer is None else played[first.example_id].metrics.get("accuracy", 0.0),
            empty=next(r.metrics["accuracy"] for r in group if not r.completion[0]["content"]),
            same_as_direct=same and first.prompt[0]["content"].startswith(question),
        )
    for rollout in played:
        if not rollout.prompt and rollout.error:
            yield Result(rollout.error.message.split()[0], [], generated=False)
