"""Replaying a run's saved actions through today's environment, with no call to the model."""

import math
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from envyard.core.errors import UsageError
from envyard.core.plain import dumps
from envyard.core.types import EnvError, Rollout, Task, stop_on_bad_input
from envyard.evaluation import settings
from envyard.evaluation.writer import RunWriter
from envyard.policies.scripted import ReplayDiverged
from envyard.rollout.blocking import together
from envyard.rollout.group import Group
from envyard.rollout.opening import open_environment
from envyard.runs.metadata import Metadata
from envyard.runs.run import Run
from envyard.runs.secrets import Secrets
from envyard.runs.store import EnvLog, RunFolder, check_unused, read_metadata, read_rollouts
from envyard.workers.handle import Handle


class Change(NamedTuple):
    example_id: int
    rollout_index: int
    before: float | None
    after: float | None
    diverged: str | None  # how the episode differs from the recording


async def rescore(path: Path, args: dict[str, Any], output: Path | None) -> tuple[Run, list[Change]]:
    run, saved = read_metadata(path), read_rollouts(path)
    if not saved or run.has_eval_runner or not (run.env_path or run.mix):
        raise UsageError(f"{path} cannot be replayed: it has no rollouts, or no module that made them.")
    if args and run.mix:
        raise UsageError("-a is for one module, and this run is of a mix.")
    run.env_args |= args
    knows_contexts = not run.is_of_first_release
    spec = replace(settings.spec_of(run), ray=None)
    fresh = {"rescored_from": str(path.absolute()), "tasks_digest": None, "time": 0.0}
    run = settings.run_of(spec, **asdict(run) | fresh)
    output = output or settings.default_folder(run, spec.module)
    check_unused(output)
    env_log = EnvLog(Secrets.of(run), keep=True)
    changes: list[Change] = []
    async with open_environment(spec, run.split, env_log.write) as handle:
        about = handle.description
        if not all(each.is_replayable for each in about.members.values() or [about]):
            raise UsageError(f"{run.env_id} is never replayed: it has many turns, and is not deterministic.")
        tasks = await _todays_tasks(handle, run, saved)
        groups = (list(group) for _, group in groupby(saved, lambda rollout: rollout.example_id))

        async def replay_some() -> None:
            for group in groups:
                writer.add(
                    replayed := await _replay(handle, tasks[group[0].example_id], group, knows_contexts)
                )
                changes.extend(
                    change for pair in zip(group, replayed, strict=True) for change in _change(*pair)
                )

        with closing(RunFolder(output, new=True)) as folder:
            writer = RunWriter(run, handle, folder, env_log)
            await together(replay_some() for _ in range(run.concurrency))
            await writer.summarize()
            return writer.finish(), sorted(changes, key=lambda change: change[:2])


def _change(old: Rollout, new: Rollout) -> Iterator[Change]:
    before, after = old.reward, new.reward
    same = before == after if before is None or after is None else math.isclose(before, after, abs_tol=1e-12)
    if not same or "diverged" in new.notes:
        yield Change(new.example_id, new.rollout_index, before, after, new.notes.get("diverged"))


async def _todays_tasks(handle: Handle, run: Metadata, saved: list[Rollout]) -> dict[int, Task]:
    """Today's task for the same problem, so that a corrected answer counts. Failing that, the saved one."""
    today: list[Task] = []
    size = 0 if run.adaptive else await handle.size(run.split)
    for index in range(min(run.num_examples or 0, 2**62 if size is None else size)):
        with suppress(EnvError):
            today.append(await handle.task(run.split, index, run.difficulty))
    by_id = {task.id: task for task in today}
    asking: dict[bytes, list[Task]] = {}
    for task in today:
        if task.prompt:
            asking.setdefault(dumps(task.prompt[-1:]), []).append(task)
    tasks = {}
    for rollout in filter(lambda rollout: rollout.task_id, saved):
        prompt = rollout.prompt if rollout.task_prompt is None else rollout.task_prompt
        old = Task(rollout.task_id, prompt, rollout.answer, rollout.info, rollout.task_seed, rollout.tags)
        alike = asking.get(dumps(prompt[-1:]), [])
        tasks[rollout.example_id] = by_id.get(old.id) or (alike[0] if len(alike) == 1 else old)
    return {rollout.example_id: Task("") for rollout in saved} | tasks


async def _replay(handle: Handle, task: Task, saved: list[Rollout], knows_contexts: bool) -> list[Rollout]:
    """A rollout that was never played to its end keeps its error."""
    played = [old for old in saved if old.stop_condition != "error"]
    group = Group(handle, task, len(played), saved[0].example_id, knows_contexts=knows_contexts)
    again = {
        new.rollout_index: new for old in played for new in await group.play(old.rollout_index, None, old)
    }
    return [
        _merged(old, again[old.rollout_index], task) if old.rollout_index in again else old for old in saved
    ]


def _merged(old: Rollout, new: Rollout, task: Task) -> Rollout:
    """Today's score, with what the model really saw."""
    stop_on_bad_input(new.error)
    if new.error and new.error.is_a(ReplayDiverged):  # the model might have acted otherwise
        notes = {"diverged": new.error.message}
        return replace(old, reward=None, metrics={}, notes=notes, error=new.error, is_completed=False)
    if dumps(new.prompt) != dumps(old.prompt):
        new.notes = new.notes | {"diverged": "Today's prompt is not the one that the model saw."}
        new.prompt, new.task_prompt = old.prompt, task.prompt
    return replace(new, task_id=old.task_id, timing=old.timing)
