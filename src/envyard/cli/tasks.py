"""`envyard tasks`."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from envyard.cli.support import ascii_json
from envyard.runs.catalogue import all_runs
from envyard.runs.task_list import TaskRate, check_unwritten, pass_rates, write_task_list
from envyard.ui.summary import columns
from envyard.util.errors import UsageError, one_line
from envyard.util.text import say

_LISTED = 50
_NUMBER = r"\s*(\d*\.?\d+)?\s*"


def tasks_command(
    *runs: Path,
    pass_rate: str = "0:1",
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    json: bool = False,
) -> None:
    """Show how often each task is solved in some runs, and write a list for --tasks.

    Args:
        runs: Run folders, training folders, or folders with runs below them.
        pass_rate: LOW:HIGH, from 0 to 1. Take only the tasks whose pass rate is in this range, ends included.
        output: A new file for the list, which eval, train and dataset take as --tasks.
        json: Print every task that is taken, and the counts, as one JSON object.
    """
    ends = re.fullmatch(f"{_NUMBER}:{_NUMBER}", pass_rate)
    low, high = (float(ends[1] or 0), float(ends[2] or 1)) if ends else (1, 0)
    if not 0 <= low <= high <= 1:
        raise UsageError(f'--pass-rate takes LOW:HIGH, from 0 to 1, such as 0.1:0.9, but is "{pass_rate}".')
    rates = pass_rates(all_runs(runs))
    chosen = [each for each in rates if each.rate is not None and low <= each.rate <= high]
    counts = {
        "never": sum(each.rate == 0 for each in rates),
        "sometimes": sum(0 < each.passed < each.scored for each in rates),
        "always": sum(each.rate == 1 for each in rates),
        "unscored": sum(each.rate is None for each in rates),
    }
    if output:
        _write(chosen, output)
    if json:
        rows = [
            {"env": each.env, "task_id": each.task.id, "pass_rate": each.rate}
            | {"passed": each.passed, "scored": each.scored, "errors": each.errors}
            for each in chosen
        ]
        print(ascii_json({"tasks": rows, **counts}))
        return
    lines = [
        [
            each.env,
            each.task.id,
            f"{each.rate:.2f}",
            f"{each.passed}/{each.scored}",
            one_line(each.question, 50),
        ]
        for each in chosen[:_LISTED]
    ]
    say(columns([["environment", "task", "pass rate", "passed", "question"], *lines]))
    if len(chosen) > _LISTED:
        say(f"and {len(chosen) - _LISTED:,} more; --json lists them all")
    solved = ", ".join(
        f"{count:,} {how}" + (" solved" if how != "unscored" else "")
        for how, count in counts.items()
        if count or how != "unscored"
    )
    say(f"\nOf {len(rates):,} tasks: {solved}. Only those that are sometimes solved teach GRPO anything.")
    if all(each.scored < 2 for each in rates):
        say("Each task has one scored rollout at most. To see more, evaluate with -r 8.")
    if output:
        say(f"Wrote {len(chosen):,} tasks to {output}.")


def _write(chosen: list[TaskRate], output: Path) -> None:
    check_unwritten(output)
    if not chosen:
        raise UsageError("No task has such a pass rate, so nothing was written.")
    if len(envs := dict.fromkeys(each.env for each in chosen)) > 1:
        raise UsageError(f"A list is for one environment, and these runs are of {', '.join(envs)}.")
    write_task_list(output, [each.task for each in chosen])
