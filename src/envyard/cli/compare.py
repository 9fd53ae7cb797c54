"""`envyard compare`."""

from pathlib import Path

from envyard.cli.findings import show_comparison
from envyard.cli.support import ascii_json
from envyard.runs.compare import compare


def compare_command(run_a: Path, run_b: Path, /, *, metric: str | None = None, json: bool = False) -> None:
    """Test whether run B is better than run A, task by task.

    Args:
        run_a: The first run's folder.
        run_b: The second run's folder.
        metric: A metric to compare in place of the reward.
        json: Print the result as one JSON object, with the ids of the tasks won and lost.
    """
    result = compare(run_a, run_b, metric)
    print(ascii_json(result) if json else show_comparison(result))
