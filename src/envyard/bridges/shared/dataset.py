"""A module's tasks as the dataset that a trainer reads."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

from envyard.bridges.shared.singly import open_singly
from envyard.bridges.shared.text_play import TextPlay
from envyard.bridges.shared.tickets import Origin, Ticket
from envyard.core.errors import UsageError
from envyard.core.plain import digest, mend
from envyard.core.types import EnvError, Message
from envyard.data.writing import NewFile
from envyard.evaluation import settings
from envyard.evaluation.options import Options, load_dotenv
from envyard.rollout.scheduler import together

NAME = "envyard"  # under which each trainer knows the bridge

_IN_FLIGHT = 16
_NO_STEP_LIMIT = 10_000  # the module's own turn limit comes first, and leaves a score


class Entry(NamedTuple):
    env: str
    position: int
    task_id: str
    opening: list[Message]
    ticket: str


def _skyrl(entry: Entry) -> dict[str, Any]:
    return {"prompt": entry.opening, "env_class": NAME, "data_source": entry.env, "ticket": entry.ticket}


def _verl(entry: Entry) -> dict[str, Any]:
    return {
        "prompt": entry.opening,
        "data_source": entry.env,
        "reward_model": {"style": "rule", "ground_truth": entry.ticket},
        "extra_info": {"index": entry.position, "task_id": entry.task_id},
    }


def _miles(entry: Entry) -> dict[str, Any]:
    return {"prompt": entry.opening, "label": entry.task_id, "metadata": {"ticket": entry.ticket}}


def _open_instruct(entry: Entry) -> dict[str, Any]:
    config = {"env_name": NAME, "ticket": entry.ticket, "opening": digest(entry.opening)}
    return {
        "messages": entry.opening,
        "ground_truth": entry.task_id,
        "dataset": "passthrough",  # the verifier that adds nothing to an environment's reward
        "env_config": {"max_steps": _NO_STEP_LIMIT, "env_configs": [config]},
    }


SHAPES: dict[str, Callable[[Entry], dict[str, Any]]] = {
    "skyrl": _skyrl,
    "verl": _verl,
    "miles": _miles,
    "slime": _miles,
    "open-instruct": _open_instruct,
}


async def write_dataset(env: str, trainer: str, path: Path, options: Options) -> int:
    """Gives the number of rows."""
    shape = SHAPES.get(trainer.lower().replace("_", "-"))
    if shape is None:
        raise UsageError.unknown("trainer", trainer, SHAPES)
    file = NewFile(path)
    rows = [mend(shape(entry)) for entry in await _entries(env, options)]
    file.write(rows)
    return len(rows)


async def _entries(env: str, options: Options) -> list[Entry]:
    load_dotenv()
    run, module = settings.new_run(env, "oracle", options)
    run.model = ""  # nobody plays
    origin = Origin.of(run)
    entries: list[Entry] = []

    async def entry(index: int) -> Entry:
        try:
            task = await handle.task(run.split, index, run.difficulty)
            play = TextPlay(handle.serving(task), task)
            opening = await play.reset()
        except EnvError as error:
            raise UsageError(f"Task {index} of {run.env_id} could not be opened: {error}") from None
        await play.close()
        return Entry(run.env_id, index, task.id, opening, Ticket(origin, task).write())

    async def work() -> None:
        for index in indices:
            entries.append(await entry(index))

    async with AsyncExitStack() as stack:
        handle = await open_singly(run, module, stack)
        settings.check_against(run, handle.description)
        try:
            await settings.count_tasks(run, handle)
        except EnvError as error:
            raise UsageError(f"{run.env_id}: {error}") from None
        indices = iter(range(run.num_examples or 0))
        await together(work() for _ in range(_IN_FLIGHT))
    return sorted(entries, key=lambda entry: entry.position)
