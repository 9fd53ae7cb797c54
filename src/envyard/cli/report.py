"""`envyard report`."""

from pathlib import Path

from envyard.cli.support import File
from envyard.core.errors import UsageError
from envyard.core.text import say
from envyard.runs.catalogue import find_runs
from envyard.ui.report.page import write_report


def report_command(*runs: Path, output: File, sample: int = 1000) -> None:
    """Write scores, comparisons, training curves and searchable transcripts as one HTML file.

    Args:
        runs: Run folders, training folders, or folders with runs below them. The first is the baseline.
        output: The .html file to write.
        sample: The most transcripts to include, over all the runs. By default 1000.
    """
    if not runs or sample < 0:
        raise UsageError("Name at least one run; and --sample, if given, must be at least 0.")
    found = [find_runs(path) for path in runs]
    for _, refusals in found:
        if refusals:
            raise UsageError(refusals[0])
    listings = {run.path.resolve(): run for each, _ in found for run in each}
    write_report(list(listings.values()), sample, output)
    say(f"Wrote {output}.")
