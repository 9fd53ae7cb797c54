# /// script
# dependencies = ["reasoning-gym==0.1.25"]
# ///
"""Reasoning Gym as it comes: default settings, and each reply handed straight to the scorer.

Some of its scorers run the reply as Python, so give this module no model's text.
"""

from functools import cache, partial
from random import Random
from typing import Any

from reasoning_gym import factory

import envyard as ey


@cache
def build(name: str, seed: int) -> tuple[Any, Any]:
    dataset = factory.create_dataset(name, seed=seed, size=1)
    return dataset, dataset[0]


def generate(name: str, rng: Random, difficulty: int) -> dict[str, Any]:
    entry = build(name, seed := rng.getrandbits(30))[1]
    return {"question": entry["question"], "answer": entry["answer"], "info": {"name": name, "seed": seed}}


def score(reply: str, info: dict[str, Any]) -> Any:
    dataset, entry = build(info["name"], info["seed"])
    return dataset.score_answer(reply, entry)


def load_environment(names: list[str] | None = None) -> ey.Environment:
    chosen = names or sorted(factory.DATASETS.keys() - {"composite"})
    return ey.Mix(
        {n: ey.SingleTurnEnv(generate=partial(generate, n), rubric=ey.Rubric([score])) for n in chosen}
    )
