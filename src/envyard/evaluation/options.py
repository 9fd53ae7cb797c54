"""What a user may ask of an evaluation, checked."""

import math
import os
from collections.abc import Callable
from typing import Any, TypedDict

from envyard.core.environment import Environment
from envyard.core.errors import UsageError, refuse_unknown
from envyard.core.plain import plain
from envyard.core.types import Message
from envyard.runs.metadata import Metadata

EnvLike = str | os.PathLike[str] | Environment
ModelLike = str | Callable[[list[Message]], Any]


LIVE = "python:"  # starts the recorded name of a model that was a function


class Options(TypedDict, total=False):
    """`envyard eval`'s flags, by their long names. None means the default."""

    env_args: dict[str, Any] | None
    base_url: str | None
    api_key_var: str | None
    num_examples: int | None
    rollouts_per_example: int | None
    concurrency: int | None
    max_tokens: int | None
    temperature: float | None
    sampling_args: dict[str, Any] | None
    split: str | None
    seed: int | None
    difficulty: int | None
    adaptive: bool | None
    metric: str | None
    retries: int | None
    timeout: float | None
    step_timeout: float | None
    memory_limit: int | None
    workers: int | None
    ray: str | None
    token_budget: int | None
    save: bool | None
    output_dir: str | os.PathLike[str] | None
    resume: str | os.PathLike[str] | None
    progress: bool | None


_LEAST = {
    "num_examples": 1,
    "rollouts_per_example": 1,
    "concurrency": 1,
    "max_tokens": 1,
    "memory_limit": 1,
    "token_budget": 1,
    "retries": 0,
    "workers": 0,
    "seed": 0,
    "difficulty": 0,
    "temperature": 0.0,
    "timeout": 0.001,
    "step_timeout": 0.001,
}


def load_dotenv() -> None:
    if not os.path.isfile(".env"):
        return
    from dotenv import dotenv_values

    try:
        values = dotenv_values(".env", encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f".env cannot be read ({error}). Save it as UTF-8.") from None
    os.environ.update({name: value for name, value in values.items() if value and name not in os.environ})


def check_number(name: str, value: Any, label: str | None = None) -> None:
    least = _LEAST[name]
    whole = isinstance(least, int)
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and least <= value < math.inf) and (name, value) != ("num_examples", -1):
        kind = "a whole number" if whole else "a number"
        also = ", or -1 for all" * (name == "num_examples")
        raise UsageError(f"{label or name} must be {kind} of at least {least}{also}, but is {value!r}.")


def given_fields(model: ModelLike | None, options: Options) -> dict[str, Any]:
    """The fields of `Metadata` that the user set."""
    refuse_unknown(options, Options.__annotations__, "There is no option")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name in ("env_args", "sampling_args"):
        if not isinstance(given.get(name, {}), dict):
            raise UsageError(f'{name} must be a JSON object, such as {{"name": 1}}, but is {given[name]!r}.')
    sampling = dict(given.pop("sampling_args", {}))
    sampling = {**sampling, **(sampling.pop("extra_body", None) or {})}
    sampling.pop("extra_body", None)
    sampling |= {name: given.pop(name) for name in ("max_tokens", "temperature") if name in given}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    if "max_completion_tokens" in sampling:
        sampling["max_completion_tokens"] = sampling.pop("max_tokens", sampling["max_completion_tokens"])
        check_number("max_tokens", sampling["max_completion_tokens"])
    if "seed" in sampling:  # sent as it is, it would make a task's rollouts all alike
        given.setdefault("seed", sampling.pop("seed"))
    if sampling.pop("n", 1) != 1 or sampling.keys() & {"model", "messages", "tools"}:
        raise UsageError("sampling_args cannot set n, model, messages or tools. For more rollouts, use -r.")
    for name, value in (given | sampling).items():
        if name in _LEAST:
            check_number(name, value)
    if sampling:
        given["sampling_args"] = sampling
    if model is not None:
        given["model"] = model if isinstance(model, str) else LIVE + getattr(model, "__name__", "function")
    try:
        return {name: plain(value) for name, value in given.items() if name in Metadata.__struct_fields__}
    except TypeError as error:
        raise UsageError(f"The run's arguments must be JSON, so that they can be saved. {error}") from None
