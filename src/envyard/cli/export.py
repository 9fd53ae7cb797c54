"""`envyard export`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from envyard.cli.support import File
from envyard.core.errors import UsageError
from envyard.core.text import say
from envyard.data.writing import NewFile
from envyard.runs.atif import trajectory
from envyard.runs.export import examples, select
from envyard.runs.store import Results, read_metadata


def export_command(
    *runs: Path,
    output: File,
    min_reward: float | None = None,
    best: int | None = None,
    keep_truncated: bool = False,
    reasoning: Annotated[bool, Parameter(negative="--no-reasoning")] = True,
    format: Literal["chat", "atif"] = "chat",
) -> None:
    """Turn good rollouts into fine-tuning data.

    Args:
        runs: One or more run folders.
        output: A new .jsonl or .parquet file.
        min_reward: The least reward to take. By default the environment's pass threshold.
        best: The most rollouts to take of one task, best first.
        keep_truncated: Take rollouts that a limit ended, too.
        reasoning: Keep the model's reasoning, in think tags, as is the default.
        format: Conversations for TRL, by default; or a trajectory in Harbor's ATIF on each line of a .jsonl.
    """
    if not runs or (best is not None and best < 1):
        raise UsageError("Name at least one run; and --best, if given, must be at least 1.")
    if format == "atif" and output.suffix.lower() != ".jsonl":
        raise UsageError(f"{output}: for ATIF the file's name must end in .jsonl.")
    file = NewFile(output)
    with ExitStack() as stack:
        opened = {path: stack.enter_context(closing(Results(path))) for path in runs}
        chosen = select(opened, min_reward, best, keep_truncated)
        if not chosen:
            raise UsageError(
                "No rollout is good enough, so nothing was written. Try --min-reward or --keep-truncated."
            )
        models = {results: read_metadata(path).model for path, results in opened.items()}
        trajectories = (
            trajectory(each.results.at(each.key), models[each.results], reasoning) for each in chosen
        )
        file.write(trajectories if format == "atif" else examples(chosen, reasoning), ragged=True)
    tasks = len({choice.task_id for choice in chosen})
    say(f"Wrote {len(chosen):,} rollouts of {tasks:,} tasks to {output}.")
