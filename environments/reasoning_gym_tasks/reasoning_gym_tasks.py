"""Reasoning Gym's problem generators, with their difficulty levels."""

import ast
import random
import re
import sys
from copy import deepcopy
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial
from random import Random
from typing import Any

import envyard as ey

INSTRUCTION = "Put your final answer between <answer> and </answer>."
ATTEMPTS = 5
SECONDS = 5.0  # of CPU time, to generate or to score

LEFT_OUT = {
    "composite": "it is a mix of the others",
    "game_of_life_halting": "it pays any text",
    "puzzle24": "it pays any four numbers that make 24",
    "syllogism": "nine answers in ten are Yes at level 0",
    "sokoban": "a problem takes seconds to make, so a time limit would decide which tasks exist",
    "codeio": "its tasks differ from process to process",
    "isomorphic_strings": "its tasks depend on PYTHONHASHSEED",
    "polynomial_multiplication": "its tasks depend on PYTHONHASHSEED",
    "ransom_note": "its tasks depend on PYTHONHASHSEED",
    "intermediate_integration": "its answers depend on PYTHONHASHSEED",
    "knight_swap": "its answers depend on PYTHONHASHSEED",
    "word_ladder": "its answers depend on PYTHONHASHSEED",
}
# These scorers run the answer as Python: through sympy, or through `eval` to read a list.
READ_A_FORMULA = (
    "countdown",
    "intermediate_integration",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
)
READ_A_LIST = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")


def top_level(name: str) -> int:
    from reasoning_gym import factory

    if not factory.has_curriculum(name):
        return 0
    return max(len(each.levels) for each in factory.create_curriculum(name).attributes.values()) - 1


@lru_cache(maxsize=1024)
def build(name: str, level: int, seed: int) -> tuple[Any, dict[str, Any]]:
    """A dataset of one problem, and that problem."""
    from reasoning_gym import factory

    dataset_class, config_class = factory.DATASETS[name]
    config = config_class()
    if top_level(name):
        curriculum = factory.create_curriculum(name)
        curriculum.set_global_level(level)
        config = curriculum.generate_configuration()
    random.seed(seed)  # some generators draw from the global one too
    dataset = dataset_class(config=replace(config, seed=seed, size=1))
    return dataset, dataset[0]


def generate(name: str, rng: Random, difficulty: int, split: str) -> dict[str, Any]:
    level = min(difficulty, top_level(name))
    for replaced in range(ATTEMPTS):
        seed = rng.getrandbits(30) + (split == "eval") * 2**30
        try:
            with ey.cpu_limit(SECONDS):
                entry = build(name, level, seed)[1]
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            continue
        question = entry["question"]
        info = {"generator": name, "level": level, "seed": seed, "replaced": replaced}
        return {
            "question": question,
            "prompt": f"{question}\n\n{INSTRUCTION}",
            "answer": entry["answer"],
            "info": info,
        }
    raise ey.InfraError(f"{name} made no problem at difficulty {level} in {ATTEMPTS} tries. {failure}")


def upstream_score(answer: str | None, info: dict[str, Any]) -> float:
    name = info["generator"]
    if not answer or (name in READ_A_FORMULA and not ey.is_formula(answer)):
        return 0.0
    dataset, entry = build(name, info["level"], info["seed"])
    if name == "gsm_symbolic" and len(re.findall(r"\d[\d,.]*", answer)) > 1:
        return 0.0  # its scorer takes the first number, even of "not 26 but 6"
    try:
        with ey.cpu_limit(SECONDS):
            if name == "coin_flip" and abs(Fraction(answer) - Fraction(entry["answer"])) > 0.005:
                return 0.0  # its scorer pays any beginning of the answer, even "0"
            return float(dataset.score_answer(answer, deepcopy(entry)))
    except MemoryError:  # which may be the machine's doing
        raise
    except Exception:  # some scorers raise at an answer that they cannot read
        return 0.0


@ey.entry_point
def load_environment(
    generators: str | list[str] = "all",
    difficulty: int = 0,
    partial_credit: bool = False,
    prefill: str | None = None,
) -> ey.Environment:
    # Imported only in functions, so that Verifiers can import this module without its requirements.
    from reasoning_gym import factory

    for name in READ_A_LIST:
        vars(sys.modules[factory.DATASETS[name][0].__module__])["eval"] = ast.literal_eval

    def correct(reply: str, info: dict[str, Any], parser: ey.Parser) -> dict[str, float]:
        credit = upstream_score(parser.parse_answer(reply), info)
        right = credit >= 1 - 1e-9
        return {"score": credit if partial_credit else right, "accuracy": right, "replaced": info["replaced"]}

    if generators == "all":
        generators = sorted(factory.DATASETS.keys() - LEFT_OUT.keys())
    parts = {}
    for name in [generators] if isinstance(generators, str) else generators:
        if name not in factory.DATASETS or name == "composite":
            raise ey.UsageError.unknown("generator", name, factory.DATASETS.keys() - {"composite"})
        parts[name] = ey.SingleTurnEnv(
            generate=partial(generate, name),
            rubric=ey.Rubric([correct]),
            parser=ey.XMLParser(["answer"]),
            prefill=prefill,
            curriculum={"initial_difficulty": difficulty, "max_difficulty": top_level(name)},
            pass_metric="accuracy",
            forfeit_reward=0.0,
            forfeit_metrics={"correct": 0.0, "accuracy": 0.0},
        )
    return ey.Mix(parts)
