"""Running an experiment. Each run's folder is named for its settings, so a second call resumes the first."""

from pathlib import Path
from typing import Any, NamedTuple, cast

from envyard.core.errors import UsageError
from envyard.core.plain import digest
from envyard.core.text import log
from envyard.evaluation import settings
from envyard.evaluation.evaluation import Evaluation
from envyard.evaluation.experiments import Point, read_experiment
from envyard.evaluation.settings import Options
from envyard.rollout.opening import NeedsVenv
from envyard.runs.run import Run, RunStopped
from envyard.runs.store import METADATA

_KEYS = ["env", "model", *(Options.__annotations__.keys() - {"save", "output_dir", "resume", "progress"})]
_TEXTS = ("model", "base_url", "api_key_var", "split", "metric")
_IDENTITY = (*settings.MEASURED, "env_id", "mix", "num_examples", "rollouts_per_example", "metric")


class Result(NamedTuple):
    varied: dict[str, Any]
    run: Run | None
    refusal: str | None  # why it did not start, or stopped


async def sweep(config: Path, overrides: dict[str, Any], output: Path | None) -> list[Result]:
    """A run that is refused does not keep the others from running."""
    points = read_experiment(config, _KEYS, overrides)
    folders = [_folder(point, config, output) for point in points]  # which checks all before any is played
    results = []
    for point, folder in zip(points, folders, strict=True):
        env, model, options = _split(point)
        if (folder / METADATA).exists():
            log.info("Taking up %s", folder)
            options["resume"] = folder
        else:
            options["output_dir"] = folder
        try:
            results.append(Result(point.varied, await Evaluation(env, model, options, False).run(), None))
        except NeedsVenv:
            raise
        except UsageError as error:
            so_far = error.run if isinstance(error, RunStopped) else None
            results.append(Result(point.varied, so_far, str(error)))
    return results


def _split(point: Point) -> tuple[str, str | None, Options]:
    options = dict(point.settings)
    env, model = options.pop("env"), options.pop("model", None)
    for name, value in {"model": model, **options}.items():
        if name in _TEXTS and not isinstance(value, str | None):
            raise UsageError(f"{name} must be text, but is {value!r}.")
    if not isinstance(options.get("adaptive", False), bool):
        raise UsageError(f"adaptive must be true or false, but is {options['adaptive']!r}.")
    return env, model, cast(Options, options)


def _folder(point: Point, config: Path, output: Path | None) -> Path:
    try:
        run, spec = settings.new_run(*_split(point))
    except UsageError as error:
        raise UsageError(f"{config}: {error}") from None
    identity = digest([getattr(run, field) for field in _IDENTITY], point.varied.get("base_url"))
    usual = settings.default_folder(run, spec.module).parent
    return (output / usual.name if output else usual) / f"{config.stem}-{identity[:8]}"
