"""Replaying a run's saved actions through today's environment, with no call to the model."""

import math
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, suppress
from itertools import groupby
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from msgspec.structs import replace

from envyard.core.errors import UsageError
from envyard.core.plain import dumps
from envyard.core.types import EnvError, Failure, Rollout, Task, stop_on_bad_input
from envyard.evaluation import settings
from envyard.evaluation.options import load_dotenv
from envyard.policies.scripted import ReplayDiverged, ReplayPolicy
from envyard.rollout.loop import Play, score_group
from envyard.rollout.opening import open_environment
from envyard.rollout.scheduler import summarize, together
from envyard.runs.envlog import EnvLog
from envyard.runs.metadata import Metadata
from envyard.runs.run import Run, examples_from
from envyard.runs.secrets import Secrets
from envyard.runs.store import RunFolder, check_unused, read_metadata, read_rollouts
from envyard.runs.summary import Tally
from envyard.workers.handle import Handle
from envyard.workers.mixed import AnyHandle


class Change(NamedTuple):
    example_id: int
    rollout_index: int
    before: float | None
    after: float | None
    diverged: str | None  # how the episode differs from the recording


async def rescore(path: Path, args: dict[str, Any], output: Path | None) -> tuple[Run, list[Change]]:
    load_dotenv()
    run, saved = read_metadata(path), read_rollouts(path)
    if not saved or run.has_eval_runner or not (run.env_path or run.mix):
        raise UsageError(f"{path} cannot be replayed: it has no rollouts, or no module that made them.")
    if args and run.mix:
        raise UsageError("-a is for one module, and this run is of a mix.")
    run.env_args |= args
    module = settings.find_again(run, None)
    run = replace(run, ray=None, rescored_from=str(path.absolute()), tasks_digest=None, time=0.0)
    run = settings.begun(run, module)
    output = output or settings.default_folder(run, module)
    check_unused(output)
    secrets = Secrets.of(run)
    env_log, began = EnvLog(secrets, keep=True), monotonic()
    changes: list[Change] = []
    async with AsyncExitStack() as stack:
        handle = await open_environment(run, module, stack, env_log.write)
        about = handle.description
        if not all(each.single_turn or each.deterministic for each in about.members.values() or [about]):
            raise UsageError(f"{run.env_id} is never replayed: it has many turns, and is not deterministic.")
        tasks = await _todays_tasks(handle, run, saved)
        run.has_group_rewards = about.has_group_rewards
        folder = stack.enter_context(closing(RunFolder(output, new=True)))
        folder.begin(run, secrets)
        env_log.save_in(output)
        tally = Tally(run.num_examples or 0, run.rollouts_per_example, run.metric, about)
        groups = (list(group) for _, group in groupby(saved, lambda rollout: rollout.example_id))

        async def replayer() -> None:
            for group in groups:
                replayed = await _replay(handle, tasks[group[0].example_id], group)
                folder.append(replayed)
                for old, new in zip(group, replayed, strict=True):
                    tally.add(new)
                    changes.extend(_change(old, new))

        await together(replayer() for _ in range(run.concurrency))
        summary = await summarize(tally, handle)
        run.conclude(summary, monotonic() - began)
        folder.finish(run)
    changes.sort(key=lambda change: change[:2])
    return Run(summary, output, *examples_from(tally, secrets)), changes


def _change(old: Rollout, new: Rollout) -> Iterator[Change]:
    before, after = old.reward, new.reward
    same = before == after if before is None or after is None else math.isclose(before, after, abs_tol=1e-12)
    if not same or "diverged" in new.notes:
        yield Change(new.example_id, new.rollout_index, before, after, new.notes.get("diverged"))


async def _todays_tasks(handle: AnyHandle, run: Metadata, saved: list[Rollout]) -> dict[int, Task]:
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


async def _replay(handle: AnyHandle, task: Task, group: list[Rollout]) -> list[Rollout]:
    """A rollout that was never played to its end keeps its error."""
    played = (old for old in group if old.stop_condition != "error")
    plays = {old.rollout_index: await _play_again(handle.serving(task), task, old) for old in played}
    if plays and handle.description.has_group_rewards:
        await score_group(handle.serving(task), list(plays.values()))
    return [_record(old, plays[old.rollout_index]) if old.rollout_index in plays else old for old in group]


async def _play_again(handle: Handle, task: Task, old: Rollout) -> Play:
    play = Play(handle, task)
    await play.run(ReplayPolicy(old, any_opening=handle.description.single_turn))
    forfeited = "forfeit" in (old.stop_condition, play.transcript.stop_condition)
    if play.score and not forfeited and dumps(play.transcript.completion) != dumps(old.completion):
        play.score, play.error = None, Failure(ReplayDiverged.__name__, "It ends otherwise than recorded.")
    return play


def _record(old: Rollout, play: Play) -> Rollout:
    new = play.record(old.example_id, old.rollout_index)
    stop_on_bad_input(new.error)
    if new.error and new.error.error == ReplayDiverged.__name__:  # the model might have acted otherwise
        notes = {"diverged": new.error.message}
        return replace(old, reward=None, metrics={}, notes=notes, error=new.error, is_completed=False)
    if dumps(new.prompt) != dumps(old.prompt):
        new.notes = new.notes | {"diverged": "Today's prompt is not the one that the model saw."}
        new.prompt, new.task_prompt = old.prompt, play.task.prompt
    return replace(new, task_id=old.task_id, timing=old.timing)
