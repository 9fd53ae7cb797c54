"""From what a user asked for, the environment variables and any earlier run, to a run's settings."""

import logging
import os
import re
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from envyard._version import __version__
from envyard.core.description import Description
from envyard.core.environment import Environment
from envyard.core.errors import UsageError, suggest
from envyard.evaluation.options import LIVE, EnvLike, ModelLike, Options, check_number, given_fields
from envyard.hub.pull import origin_of
from envyard.modules.find import Module, find, url_args
from envyard.modules.mixes import is_mix, read_mix
from envyard.policies.choose import default_model, endpoint_for
from envyard.runs.metadata import Metadata
from envyard.runs.secrets import reveal
from envyard.workers.mixed import AnyHandle

log = logging.getLogger("envyard")

ENDLESS_DEFAULT = 100  # tasks taken of an endless split
MEASURED = ("env_args", "model", "sampling_args", "split", "seed", "difficulty", "adaptive")


def _name_of(env: EnvLike) -> str:
    if isinstance(env, Environment):
        return type(env).__name__
    return Path(env).stem if is_mix(env) else find(env).name


def new_run(env: EnvLike | None, model: ModelLike | None, options: Options) -> tuple[Metadata, Module | None]:
    if env is None:
        raise UsageError("Name an environment (`envyard list` shows them), or a run to --resume.")
    given = given_fields(model, options)
    for name in ("num_examples", "rollouts_per_example"):
        if name not in given and (text := os.environ.get(name.upper(), "").strip()):
            given[name] = int(text) if re.fullmatch(r"-?\d+", text) else text
            check_number(name, given[name], label=f"The variable {name.upper()}")
    module = None if isinstance(env, Environment) or is_mix(env) else find(env)
    if module is None and "env_args" in given:
        raise UsageError(
            "env_args are for one module to load. A mix has its own, and a live object is loaded."
        )
    if url := url_args(env):
        given["env_args"] = given.get("env_args", {}) | url
    if is_mix(env) and not isinstance(env, Environment):
        given["mix"] = read_mix(env)
    given["model"] = given.get("model") or default_model()
    run = Metadata(env_id=module.name if module else _name_of(env), **given)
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
        "env_origin": origin_of(module) if module else None,
    }
    for label, member in run.mix.items():
        if origin := origin_of(find(member.name)):
            versions[f"env_origin:{label}"] = origin
    date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return replace(run, env_path=module.root if module else None, date=date, version_info=versions)


def resumed_run(was: Metadata, env: EnvLike | None, model: ModelLike | None, options: Options) -> Metadata:
    if options.get("output_dir") is not None or options.get("save") is False:
        raise UsageError("A resumed run is saved where it is, so it takes neither -o nor --no-save.")
    given = given_fields(model, options)
    for name in MEASURED:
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
    return base / "outputs" / "evals" / label / new_id()


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
