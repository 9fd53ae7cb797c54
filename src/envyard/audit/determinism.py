"""Checks that another process gives the same tasks, observations and rewards."""

import math
from collections.abc import Callable

from envyard.audit.evidence import Evidence
from envyard.audit.probes import Finding, Probe, Severity
from envyard.audit.sampling import TaskSample, spread
from envyard.core.types import EnvError
from envyard.rollout.blocking import together
from envyard.util.plain import digest
from envyard.workers.handle import Handle
from envyard.workers.wire import STEP_TIMEOUT

_FIX_TASKS = "Draw from the rng that generate gets, or a seeded one; sort any set; do not use hash()."
_FIX_REWARDS = (
    "Keep an episode's data in its state, and use no clock, hash() or unseeded generator. "
    "If that cannot be helped, give the environment deterministic=False."
)


async def same_tasks(elsewhere: Handle, sample: TaskSample, has_time: Callable[[], bool]) -> list[Finding]:
    """Check that another process makes the same tasks. Asking backwards exposes hidden order."""
    for number, index in enumerate(reversed(spread(list(sample.tasks), 200))):
        if number > 2 and not has_time():
            break
        task = sample.tasks[index]
        try:
            other = await elsewhere.task(sample.split, index, None, sample.part)
            changed = [
                name
                for name in ("prompt", "answer", "info")
                if digest(getattr(task, name)) != digest(getattr(other, name))
            ]
            what = changed and f"has another {changed[0]}: {getattr(other, changed[0])!r:.300}"
        except EnvError as error:
            what = "" if error.failure.error == STEP_TIMEOUT else f"cannot be made: {error}"
        if what:
            detail = f"In a second process, with other hash and global random seeds, task {index} {what}"
            # Verifiers makes no such promise, and envyard gives each of its workers the same seeds.
            is_foreign = elsewhere.description.of(task.tags).is_foreign
            return [Finding("determinism", "warning" if is_foreign else "error", detail, _FIX_TASKS, task)]
    return []


async def same_rewards(evidence: Evidence) -> None:
    """Check that rewards repeat, by playing each probe twice more, side by side in one process."""
    played = [each.probe for each in evidence.solutions.values()] + evidence.scored("the format alone")[:4]
    probes = [probe for probe in (*reversed(played), *played) if probe.rollout.irreversible is not True]
    again = await together(evidence.elsewhere.play(probe.task, probe.replies) for probe in probes)
    for first, second in zip(probes, again, strict=True):
        if second.hung:  # the one process is slower
            continue
        if second.fault or not math.isclose(first.reward, second.reward, abs_tol=1e-9):
            what = f"earned {first.reward:g} at first, and {second.fault or f'{second.reward:g}'}"
        elif _seen(first) != _seen(second):
            what = "led to other observations"
        else:
            continue
        detail = f"The same replies {what} in a second process, beside other episodes."
        is_of_the_reward = evidence.description.single_turn and _seen(first) == _seen(second)
        severity: Severity = "warning" if evidence.is_foreign and not is_of_the_reward else "error"
        evidence.findings.append(first.proves("determinism", severity, detail, _FIX_REWARDS, "rewards"))
        return


def _seen(probe: Probe) -> str:
    return digest(probe.rollout.prompt, probe.rollout.completion)
