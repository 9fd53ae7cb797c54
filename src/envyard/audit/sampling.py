"""Which tasks to check: some from every part of an environment, and from every tag."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from random import Random

from envyard.audit.probes import Finding
from envyard.core.description import PART
from envyard.core.types import EnvError, Task, stop_on_bad_input
from envyard.rollout.blocking import together
from envyard.util.calling import T
from envyard.workers.handle import Handle
from envyard.workers.wire import STEP_TIMEOUT

_MOST_READ = 20_000  # of a finite split
_MOST_MADE = 200  # of an endless one


@dataclass
class TaskSample:
    """The tasks read from one part of an environment, by index."""

    part: str | None
    split: str
    size: int | None
    tasks: dict[int, Task] = field(default_factory=dict)
    failures: list[Finding] = field(default_factory=list)
    same_splits: list[str] = field(default_factory=list)  # others that have the same tasks

    @property
    def splits(self) -> list[str]:
        return [self.split, *self.same_splits]

    @property
    def is_partial(self) -> bool:
        return len(self.tasks) != self.size


async def read_sample(handle: Handle, sample: TaskSample, has_time: Callable[[], bool]) -> None:
    """Fill it, from all over its split, in ever larger batches while there is time."""
    split, part = sample.split, sample.part
    indices = list(range(_MOST_MADE)) if sample.size is None else spread(list(range(sample.size)), _MOST_READ)
    if sample.size:
        Random(0).shuffle(indices)

    async def read(index: int) -> None:
        try:
            sample.tasks[index] = await handle.task(split, index, None, part)
        except EnvError as error:
            stop_on_bad_input(error.failure)
            detail = f"Task {index} of {part or split} cannot be made: {error}"
            unmade = Task(f"{split}/{index}", tags={PART: part} if part else {})
            is_slow = error.failure.error == STEP_TIMEOUT and not sample.tasks  # as all of them may be
            fix = "Raise --step-timeout." if is_slow else "Make every index give a task."
            sample.failures.append(Finding("tasks", "warning" if is_slow else "error", detail, fix, unmade))

    try:
        while indices and not sample.failures and (has_time() or not sample.tasks):
            batch = max(4, min(len(sample.tasks), 10 if sample.size is None else 500))
            await together(map(read, indices[:batch]))
            del indices[:batch]
    finally:
        sample.tasks = dict(sorted(sample.tasks.items()))


async def is_same_split(handle: Handle, sample: TaskSample, split: str, size: int | None) -> bool:
    """Tell whether another split has the sample's tasks, as when one dataset serves both."""
    if size != sample.size or not sample.tasks:
        return False
    indices = spread(list(sample.tasks), 200 if size else 3)
    others = await together(handle.task(split, index, None, sample.part) for index in indices)
    return others == [sample.tasks[index] for index in indices]


def by_tag(sample: TaskSample) -> list[list[int]]:
    """Group the tasks' indices by the tags that they share."""
    buckets = defaultdict(list)
    for index, task in sample.tasks.items():
        buckets[tuple(task.tags.items())].append(index)
    return list(buckets.values())


def spread(indices: list[int], count: int) -> list[int]:
    """Pick at most `count` indices from the whole range, by a stride that matches no pattern."""
    if len(indices) <= count:
        return indices
    edges = [k * len(indices) // max(1, count) for k in range(count + 1)]
    return [indices[a + int(k * 0.6180339887 % 1 * (b - a))] for k, (a, b) in enumerate(pairwise(edges))]


def interleaved(lists: Iterable[list[T]]) -> list[T]:
    """Take the first item of each list, then the second of each, and so on."""
    return [item for row in zip_longest(*lists) for item in row if item is not None]
