"""Checks that tasks and rewards are the same in another process, and whatever else has been played."""

import math

from envyard.audit.findings import Finding
from envyard.audit.sampling import Shelf, spread
from envyard.audit.trials import Player, Trial
from envyard.core.plain import digest
from envyard.core.types import EnvError
from envyard.rollout.blocking import together
from envyard.workers.handle import Handle

_MEND_REWARDS = (
    "Keep an episode's data in its state, and use no clock, hash() or unseeded generator. "
    "If that cannot be helped, give the environment deterministic=False."
)


async def same_tasks(elsewhere: Handle, shelf: Shelf) -> list[Finding]:
    """They are asked for backwards, which also shows a task that depends on those before it."""
    mend = "Draw from the rng that generate gets, or a seeded one; sort any set; do not use hash()."
    for index in reversed(spread(list(shelf.tasks), 200)):
        task = shelf.tasks[index]
        try:
            other = await elsewhere.task(shelf.split, index, None, shelf.part)
            changed = [
                name
                for name in ("prompt", "answer", "info")
                if digest(getattr(task, name)) != digest(getattr(other, name))
            ]
            what = changed and f"has another {changed[0]}: {getattr(other, changed[0])!r:.300}"
        except EnvError as error:
            what = f"cannot be made: {error}"
        if what:
            detail = f"In a second process, with other hash and global random seeds, task {index} {what}"
            return [Finding("determinism", "error", detail, mend, task)]
    return []


async def same_rewards(elsewhere: Player, trials: list[Trial]) -> list[Finding]:
    """Each is played twice more, all in one process and side by side."""
    trials = [*reversed(trials), *trials]
    again = await together(elsewhere.play(trial.task, trial.replies) for trial in trials)
    for first, second in zip(trials, again, strict=True):
        if second.fault or not math.isclose(first.reward, second.reward, abs_tol=1e-9):
            what = f"earned {first.reward:g} at first, and {second.fault or f'{second.reward:g}'}"
        elif _seen(first) != _seen(second):
            what = "led to other observations"
        else:
            continue
        detail = f"The same replies {what} in a second process, beside other episodes."
        return [Finding("determinism", "error", detail, _MEND_REWARDS, first.task, first.replies)]
    return []


def _seen(trial: Trial) -> str:
    return digest(trial.rollout.prompt, trial.rollout.completion)
