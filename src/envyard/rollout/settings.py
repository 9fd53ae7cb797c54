"""From what a user asked for, the environment variables and any earlier run, to a run's settings."""

import logging
import math
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from msgspec.structs import replace

from envyard._version import __version__
from envyard.core.environment import Environment
from envyard.core.errors import UsageError, suggest
from envyard.core.plain import plain
from envyard.core.types import Message
from envyard.hub.find import Module, find
from envyard.hub.mixes import is_mix, read_mix
from envyard.policies.choose import default_model, endpoint_for
from envyard.runs.metadata import Metadata
from envyard.runs.secrets import reveal
from envyard.workers.host import Description
from envyard.workers.mixed import AnyHandle

EnvLike = str | os.PathLike[str] | Environment
ModelLike = str | Callable[[list[Message]], Any]

log = logging.getLogger("envyard")

ENDLESS_DEFAULT = 100  # tasks taken of an endless split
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
_MEASURED = ("env_args", "model", "sampling_args", "split", "seed", "difficulty", "adaptive")


def load_dotenv() -> None:
    if not os.path.isfile(".env"):
        return
    from dotenv import dotenv_values

    try:
        values = dotenv_values(".env", encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f".env cannot be read ({error}). Save it as UTF-8.") from None
    os.environ.update({name: value for name, value in values.items() if value and name not in os.environ})


def _check(name: str, value: Any, label: str | None = None) -> None:
    least = _LEAST[name]
    whole = isinstance(least, int)
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and least <= value < math.inf) and (name, value) != ("num_examples", -1):
        kind = "a whole number" if whole else "a number"
        also = ", or -1 for all" * (name == "num_examples")
        raise UsageError(f"{label or name} must be {kind} of at least {least}{also}, but is {value!r}.")


def _given(model: ModelLike | None, options: Options) -> dict[str, Any]:
    """The fields of `Metadata` that the user set."""
    for name in options.keys() - Options.__annotations__.keys():
        raise UsageError.unknown("option", name, Options.__annotations__)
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
        _check("max_tokens", sampling["max_completion_tokens"])
    if "seed" in sampling:  # sent as it is, it would make a task's rollouts all alike
        given.setdefault("seed", sampling.pop("seed"))
    if sampling.pop("n", 1) != 1 or sampling.keys() & {"model", "messages", "tools"}:
        raise UsageError("sampling_args cannot set n, model, messages or tools. For more rollouts, use -r.")
    for name, value in (given | sampling).items():
        if name in _LEAST:
            _check(name, value)
    if sampling:
        given["sampling_args"] = sampling
    if model is not None:
        given["model"] = model if isinstance(model, str) else LIVE + getattr(model, "__name__", "function")
    try:
        return {name: plain(value) for name, value in given.items() if name in Metadata.__struct_fields__}
    except TypeError as error:
        raise UsageError(f"The run's arguments must be JSON, so that they can be saved. {error}") from None


def _name_of(env: EnvLike) -> str:
    if isinstance(env, Environment):
        return type(env).__name__
    return Path(env).stem if is_mix(env) else find(env).name


def new_run(env: EnvLike | None, model: ModelLike | None, options: Options) -> tuple[Metadata, Module | None]:
    if env is None:
        raise UsageError("Name an environment (`envyard list` shows them), or a run to --resume.")
    given = _given(model, options)
    for name in ("num_examples", "rollouts_per_example"):
        if name not in given and (text := os.environ.get(name.upper(), "").strip()):
            given[name] = int(text) if re.fullmatch(r"-?\d+", text) else text
            _check(name, given[name], label=f"The variable {name.upper()}")
    module = None if isinstance(env, Environment) or is_mix(env) else find(env)
    if module is None and "env_args" in given:
        raise UsageError(
            "env_args are for one module to load. A mix has its own, and a live object is loaded."
        )
    if is_mix(env) and not isinstance(env, Environment):
        given["mix"] = read_mix(env)
    given["model"] = given.get("model") or default_model()
    run = Metadata(env_id=_name_of(env), **given)
    run.base_url = None if callable(model) else endpoint_for(run.model, run.base_url)
    run.cwd = os.getcwd()
    return begun(run, module), module


def begun(run: Metadata, module: Module | None) -> Metadata:
    """The run with today's date and versions."""
    versions = {
        "envyard": __version__,
        "python": sys.version.split()[0],
        "env_version": module.version() if module else None,
        "env_source": module.source if module else None,
    }
    date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return replace(run, env_path=module.root if module else None, date=date, version_info=versions)


def resumed_run(was: Metadata, env: EnvLike | None, model: ModelLike | None, options: Options) -> Metadata:
    if options.get("output_dir") is not None or options.get("save") is False:
        raise UsageError("A resumed run is saved where it is, so it takes neither -o nor --no-save.")
    given = _given(model, options)
    for name in _MEASURED:
        if name in given and given[name] != reveal(getattr(was, name)):
            raise UsageError(
                f"A resumed run keeps its {name}, {getattr(was, name)!r}. To change it, start a new run."
            )
    if isinstance(env, str | os.PathLike) and _name_of(env) != was.env_id:
        raise UsageError(f"The run is of {was.env_id}, not of {env}.")
    for name in ("num_examples", "rollouts_per_example"):
        if 0 < given.get(name, 0) < getattr(was, name):
            raise UsageError(
                f"The run has {name}={getattr(was, name)}. Resuming can raise that, but not lower it."
            )
    return replace(was, **given)


def revive(run: Metadata, env: EnvLike | None, model: ModelLike | None) -> Module | None:
    """Get a saved run's settings ready to be used again, and find its module."""
    if not (env or run.env_path or run.mix) or (run.model.startswith(LIVE) and not callable(model)):
        raise UsageError(
            "The run was made from Python objects. Pass them to ey.evaluate again, with resume=."
        )
    run.sampling_args, run.base_url = reveal([run.sampling_args, run.base_url])
    return find_again(run, env)


def find_again(run: Metadata, env: EnvLike | None) -> Module | None:
    """The environment's part of `revive`."""
    run.env_args = reveal(run.env_args)
    run.mix = {label: replace(member, args=reveal(member.args)) for label, member in run.mix.items()}
    if not os.path.isdir(run.cwd):
        run.cwd = os.getcwd()
    if isinstance(env, Environment) or run.mix:
        return None
    in_place = run.version_info.get("env_source") != "installed" and os.path.exists(run.env_path or "")
    return find(env or (run.env_path if in_place else None) or run.env_id)


def check_against(run: Metadata, about: Description) -> None:
    """Refuse what the environment cannot do, and record what it is like."""
    if run.split not in about.splits:
        raise UsageError(f'{run.env_id} has no split "{run.split}". {suggest(run.split, about.splits)}')
    if run.model == "oracle" and not about.has_oracle:
        raise UsageError(f"{run.env_id} has no oracle. Give the environment one with oracle=.")
    if (run.adaptive or run.difficulty is not None) and not about.has_levels:
        raise UsageError(f"{run.env_id} has no difficulty levels, so it takes no --difficulty or --adaptive.")
    run.has_group_rewards, run.has_eval_runner = about.has_group_rewards, about.has_eval_runner
    run.pass_threshold = about.pass_threshold


async def count_tasks(run: Metadata, handle: AnyHandle) -> None:
    size, asked = None if run.adaptive else await handle.size(run.split), run.num_examples
    if size is None and asked == -1:
        raise UsageError(f'The split "{run.split}" is endless, so -n -1 would never finish. Give a number.')
    if size == 0:
        raise UsageError(f'The split "{run.split}" of {run.env_id} has no tasks.')
    if size is not None and asked and asked > size:
        log.warning('The split "%s" has only %d tasks; taking them all.', run.split, size)
    run.num_examples = min(asked, size or asked) if asked and asked > 0 else size or ENDLESS_DEFAULT
    run.tasks_digest = None if run.adaptive else await handle.fingerprint(run.split, run.num_examples)


def default_folder(run: Metadata, module: Module | None) -> Path:
    beside = module and module.source == "local" and os.path.isdir(module.root)
    base = Path(os.path.relpath(module.root)) if module and beside else Path()
    label = re.sub(r'[/:\\<>"|?*\x00-\x1f]', "--", f"{run.env_id}--{run.model}")[:200]
    return base / "outputs" / "evals" / label / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
