"""How often each task of some runs was solved, and the list of tasks that `--tasks` takes."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

from msgspec import Struct, json

from envyard.core.description import MODULE, PART
from envyard.core.types import ListedTask, Rollout
from envyard.runs.catalogue import Listing
from envyard.runs.reader import Results
from envyard.util.errors import UsageError
from envyard.util.files import read_stored, replace_file
from envyard.util.messages import text_of
from envyard.util.plain import dumps

FORMAT_VERSION = 1


class TaskRate(Struct):
    env: str
    task: ListedTask
    question: str
    scored: int = 0
    passed: int = 0
    errors: int = 0

    @property
    def rate(self) -> float | None:
        return self.passed / self.scored if self.scored else None


class TaskList(Struct):
    tasks: list[ListedTask]
    format_version: int = FORMAT_VERSION


def listed_task(run: Listing, rollout: Rollout) -> ListedTask:
    split = run.metadata.split if run.metadata else "eval"
    return listed_at(rollout.task_id, rollout.tags, split, rollout.example_id)


def listed_at(task_id: str, tags: Mapping[str, str], split: str, index: int) -> ListedTask:
    part, level = "/".join(tags[tag] for tag in (MODULE, PART) if tag in tags), tags.get("difficulty", "")
    return ListedTask(task_id, split, index, part or None, int(level) if level.isdecimal() else None)


def pass_rates(runs: Iterable[Listing]) -> list[TaskRate]:
    """A rollout passes as it does for its run's pass@k. One with an error is left out."""
    rates: dict[tuple[str, str], TaskRate] = {}
    for run in runs:
        with closing(Results(run)) as rollouts:
            for rollout in rollouts:
                if not rollout.task_id:  # it could not be made
                    continue
                if (key := (run.env, rollout.task_id)) not in rates:
                    question = text_of(rollout.prompt[-1]) if rollout.prompt else ""
                    rates[key] = TaskRate(run.env, listed_task(run, rollout), question)
                rate, passed = rates[key], run.passes(rollout)
                rate.scored += passed is not None
                rate.passed += bool(passed)
                rate.errors += rollout.reward is None
    return list(rates.values())


def check_unwritten(path: Path) -> None:
    if path.exists():
        raise UsageError(f"{path} exists. Choose another name, or remove it.")


def write_task_list(path: Path, tasks: list[ListedTask]) -> None:
    replace_file(path, json.format(dumps(TaskList(tasks))) + b"\n")


def read_task_list(path: str | os.PathLike[str]) -> list[ListedTask]:
    if not (tasks := read_stored(Path(path).expanduser(), TaskList, FORMAT_VERSION).tasks):
        raise UsageError(f"{path} lists no tasks.")
    return tasks
