"""rlve-gym, made safe to call: no torch, no runaway threads, and no model's code run."""

import copy
import importlib
import inspect
import random
import re
import sys
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy

import envyard as ey

VERIFY_SECONDS = 2.0
WRONG = {"reward": -1.0, "accuracy": 0, "format_score": 0}

# These hand any answer to sympy, which runs it. The Countdowns use eval, but on digits and operators only.
EVALUATE_THE_ANSWER = ("Integral", "Differentiate")


def use_clone(folder: str) -> None:
    if not Path(folder, "Gym", "environment.py").is_file():
        raise ey.UsageError(f"{folder} is not a clone of RLVE: it has no Gym/environment.py.")
    sys.path.insert(0, str(Path(folder).resolve()))


@cache
def registries() -> tuple[dict[str, Any], dict[str, Any]]:
    """The environments' classes and their controllers', by name."""
    stand_in = sys.modules.setdefault("torch", fake := ModuleType("torch"))  # imported only to be seeded
    try:
        base: Any = importlib.import_module("Gym.environment")
    finally:
        if stand_in is fake:
            del sys.modules["torch"]
    # Its time limit leaves the work running in a thread, on the global generators. We have our own.
    base.timeout = lambda seconds: lambda func: func
    environments = importlib.import_module("Gym.environments").identifier2environment
    return environments, importlib.import_module("Gym.parameter_controllers").identifier2controller


@lru_cache(maxsize=4096)
def parameters_at(name: str, difficulty: int) -> list[dict[str, Any]]:
    controller = registries()[1][name]()
    for _ in range(difficulty):
        controller.update()
    return list(controller.get_parameter_list())


def check_parameters(name: str, given: dict[str, Any]) -> None:
    """Upstream ignores a parameter that it does not know, and reports a bad one only as False."""
    usual = list(parameters_at(name, 0)[0])
    source = inspect.getsource(sys.modules[registries()[0][name].__module__])
    for key in given.keys() - set(usual):
        is_read = rf'parameter\.get\("{re.escape(key)}"|"{re.escape(key)}" in self\.parameter'
        if not re.search(is_read, source):
            raise ey.UsageError.unknown(f"parameter of {name} called", key, usual)
    errors = []
    for seed in range(3):
        try:
            with suppress(TimeoutError), ey.cpu_limit(1):
                generate(name, given, seed)
            return
        except Exception as error:
            errors.append(error)
    missing = [key for key in usual if key not in given]
    cause = f"it lacks {', '.join(missing)}" if missing else f"{type(errors[0]).__name__}: {errors[0]}"
    raise ey.UsageError(f"{name} cannot generate a problem from the kwargs {given}: {cause}.")


def generate(name: str, parameters: dict[str, Any], seed: int) -> Any:
    """What upstream's `generator` does, on this thread and without swallowing errors."""
    problem = registries()[0][name]()
    problem.seed, problem.parameter = seed, copy.deepcopy(parameters)
    random.seed(seed)
    numpy.random.seed(seed)
    problem._generate()
    return problem


def verify(name: str, problem: Any, answer: str | None) -> dict[str, float]:
    if answer is None or (name in EVALUATE_THE_ANSWER and not ey.is_formula(answer)):
        return WRONG
    # Given the whole reply, upstream loses an answer to an "Assistant:" after it or an open tag before it.
    text = answer if name == "PolyaModel" else f"<answer>{answer}</answer>"
    try:
        with ey.cpu_limit(VERIFY_SECONDS):
            verdict: dict[str, float] = problem.verifier(text)
    except TimeoutError:
        return WRONG
    return verdict
