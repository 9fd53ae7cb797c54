"""Which of the groups that were played go into a step, and what can be said of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

from envyard.core.description import Description
from envyard.core.errors import UsageError, suggest
from envyard.core.types import Rollout, value_of
from envyard.train.training_env import Row

Rows = list[Row]


def is_flat(group: Rows, metric: str | None) -> bool:
    """Whether its scored rollouts are all equal, so that none has an advantage."""
    return len({value_of(row.rollout, metric) for row in group} - {None}) < 2


def fill(
    play: Callable[[int], list[Rows]], wanted: int, resamples: int, metric: str | None
) -> tuple[list[Rows], list[Rows]]:
    """DAPO's dynamic sampling, bounded: the step's groups, and all that were played.

    When the rounds run out, flat groups make up the number, those with the fewest errors first.
    """
    played: list[Rows] = []
    useful: list[Rows] = []
    for _ in range(1 + resamples):
        played += play(wanted - len(useful))
        _check_metric(played, metric)
        useful = [group for group in played if not is_flat(group, metric)]
        if len(useful) == wanted:
            break
    flat = (group for group in played if is_flat(group, metric))
    spare = sorted(flat, key=lambda group: sum(row.rollout.reward is None for row in group))
    return (useful + spare)[:wanted], played


def _check_metric(groups: list[Rows], metric: str | None) -> None:
    scored = [rollout for rollout in rollouts_of(groups) if rollout.reward is not None]
    known = {name for rollout in scored for name in rollout.metrics}
    if metric and scored and metric not in known:
        raise UsageError(f'No rollout has the resample_metric "{metric}". {suggest(metric, known)}')


def rollouts_of(groups: Iterable[Rows]) -> list[Rollout]:
    return [row.rollout for group in groups for row in group]


def is_overlong(rollout: Rollout) -> bool:
    cut = any(turn.finish_reason == "length" for turn in rollout.turns)
    return cut or rollout.stop_condition == "context_overflow"


def measure(played: list[Rows], metric: str | None, about: Description) -> dict[str, float]:
    """Means over everything that was played. TRL's own `reward` is of the chosen groups alone."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    for rollout in rollouts_of(played):
        values["error_rate"].append(rollout.reward is None)
        if rollout.reward is not None:
            own = {"reward": rollout.reward, "pass_rate": about.passes(rollout, None)}
            own |= {"turns": len(rollout.turns), "overlong_rate": is_overlong(rollout)}
            for name, value in (own | {f"metrics/{n}": v for n, v in rollout.metrics.items()}).items():
                values[name] += [] if value is None else [value]
    counts = {"groups": len(played), "flat_groups": sum(is_flat(group, metric) for group in played)}
    means = {name: fmean(each) for name, each in values.items() if each}
    return {f"played/{name}": float(value) for name, value in (counts | means).items()}
