"""An environment cut down to the tasks that `--tasks` lists."""

from collections import defaultdict
from contextlib import suppress

from msgspec.structs import replace

from envyard.core.types import EnvError, ListedTask, Task
from envyard.rollout.blocking import together
from envyard.util.errors import UsageError
from envyard.util.plain import digest
from envyard.workers.handle import Handle

_LEAST_SOUGHT, _BATCH = 1000, 256  # tasks of an endless split


class _ListedHandle:
    """A handle whose every split is the list. A task keeps its level, and a part weighs as its share."""

    def __init__(self, handle: Handle, tasks: list[Task]) -> None:
        self.modules, self.owner, self.summarize = handle.modules, handle.owner, handle.summarize
        whole = handle.description
        self._tasks = defaultdict[str | None, list[Task]](list)
        for task in tasks:
            for key in {None, whole.part_of(task.tags)}:
                self._tasks[key].append(task)
        mixed = {
            key: replace(whole.mixed[key], weight=len(own), has_levels=False)
            for key, own in self._tasks.items()
            if key
        }
        self.description = replace(whole, mixed=mixed, has_levels=False)

    async def size(self, split: str, part: str | None = None) -> int:
        return len(self._tasks[part])

    async def task(
        self, split: str, index: int, difficulty: int | None = None, part: str | None = None
    ) -> Task:
        return self._tasks[part][index]

    async def fingerprint(self, split: str, count: int) -> str:
        return digest(self._tasks[None][:count])


async def only_listed(handle: Handle, name: str, listed: list[ListedTask]) -> Handle:
    """Today's module makes the tasks, which are found by their ids, so a new system prompt applies."""
    if handle.description.has_eval_runner:
        raise UsageError(f"{name} has an eval_runner of its own, so it takes no --tasks.")
    found = await find_listed(handle, listed)
    if missing := [each.id for each in listed if each.id not in found]:
        raise UsageError(
            f'{name} lacks {len(missing):,} of the {len(listed):,} listed tasks, such as "{missing[0]}". '
            "Give it the arguments of the runs that the list was made from."
        )
    return _ListedHandle(handle, [found[each.id] for each in listed])


async def find_listed(handle: Handle, listed: list[ListedTask]) -> dict[str, Task]:
    """Find those of the listed tasks that the environment has, by their ids."""
    description, found = handle.description, dict[str, Task]()
    places = defaultdict[tuple[str, str | None, int | None], list[ListedTask]](list)
    for each in listed:
        split = each.split if each.split in description.splits else description.splits[0]
        places[split, each.part if each.part in description.parts else None, each.difficulty].append(each)
    for (split, part, level), wanted in places.items():
        found |= await _find(handle, split, part, level, wanted)
    return found


async def _find(
    handle: Handle, split: str, part: str | None, level: int | None, wanted: list[ListedTask]
) -> dict[str, Task]:
    """Find listed tasks: first where each stood in its run, or where its id says; then from the start."""
    size, ids, found = await handle.size(split, part), {each.id for each in wanted}, dict[str, Task]()

    async def look_at(index: int) -> None:
        with suppress(EnvError):
            if (task := await handle.task(split, index, level, part)).id in ids:
                found[task.id] = task

    endings = (each.id.rpartition("-")[2] for each in wanted if "-" in each.id)
    numbered = [int(ending) for ending in endings if size is None and ending.isdecimal() and len(ending) < 10]
    likely = numbered or [each.index for each in wanted if size is None or each.index < size]
    end = 0 if numbered else size if size is not None else max(_LEAST_SOUGHT, *likely)
    for indices in (likely, range(end)):
        for start in range(0, len(indices), _BATCH):
            if len(found) < len(ids):
                await together(map(look_at, indices[start : start + _BATCH]))
    return found
