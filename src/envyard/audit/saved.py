"""Paid replies from saved runs, which stand in for an oracle."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from envyard.audit.sampling import TaskSample
from envyard.core.types import Rollout
from envyard.rollout.listed import find_listed
from envyard.runs.catalogue import all_runs
from envyard.runs.reader import Results
from envyard.runs.task_list import listed_task
from envyard.util.errors import UsageError
from envyard.util.messages import Message, is_reply
from envyard.workers.handle import Handle

_MOST_TASKS = 400


class SavedReplies:
    """The best passing rollout of each task in some runs. `replies` has its replies, by the task's id."""

    def __init__(self, paths: Sequence[Path]) -> None:
        best, self._listed = dict[str, Rollout](), {}
        for run in all_runs(paths) if paths else ():
            with closing(Results(run, with_labels=False)) as rollouts:
                for each in filter(run.passes, rollouts):
                    known = best.get(each.task_id)
                    if (each.reward or 0) > (known.reward or 0) if known else len(best) < _MOST_TASKS:
                        best[each.task_id], self._listed[each.task_id] = each, listed_task(run, each)
        if paths and not best:
            raise UsageError("No rollout of the runs given with --from passes, so none can be started from.")
        self.replies: dict[str, list[Message]] = {
            task: list(filter(is_reply, each.completion)) for task, each in best.items()
        }

    async def add_tasks(self, handle: Handle, samples: list[TaskSample]) -> None:
        """Add the runs' tasks to the samples that lack them, as those of another level do."""
        known = {task.id for sample in samples for task in sample.tasks.values()}
        wanted = [each for each in self._listed.values() if each.id not in known]
        wanted = [each for each in wanted if any(each.split in s.splits and s.is_partial for s in samples)]
        for task in (await find_listed(handle, wanted)).values():
            split, part = self._listed[task.id].split, handle.description.part_of(task.tags)
            for sample in [each for each in samples if each.part == part and split in each.splits]:
                sample.tasks[-1 - len(sample.tasks)] = task  # its own index is not known
                known.add(task.id)
        if self.replies and known.isdisjoint(self.replies):
            raise UsageError(
                "The runs given with --from have none of the tasks that are checked. "
                "Give the arguments that they were made with, and their --split."
            )
