"""Prints the table of the rlve module's README, and writes its catalogue."""

from collections.abc import Iterable
from pathlib import Path

from benchmarks.common import machine, table
from benchmarks.rlve.sweep import Result, sweep

CATALOGUE = Path(__file__).parents[2] / "environments" / "rlve" / "CATALOGUE.md"
LEVELS = (0, 5)


def names(results: Iterable[Result]) -> str:
    return ", ".join(result.name for result in results) or "none"


def figures(results: list[Result]) -> list[str]:
    made = [r for r in results if r.generated]
    with_reference = [r for r in made if r.oracle is not None]
    wrong = [r for r in made if r.oracle == 0]
    return [
        f"{len(made)} of {len(results)}; not: {names(r for r in results if not r.generated)}",
        names(r for r in made if r.replaced),
        f"{len(with_reference) - len(wrong)} of {len(with_reference)}; not: {names(wrong)}",
        f"{sum(r.empty == 0 for r in made)} of {len(made)}",
        names(r for r in made if not r.same_as_direct),
    ]


def main() -> None:
    levels = [list(sweep("all", 400, level)) for level in LEVELS]
    labels = [
        "Generated",
        "Needed a replacement",
        "Oracle right",
        "Empty reply wrong",
        "Differ from rlve-gym",
    ]
    print(
        table(
            ["", *(f"Difficulty {level}" for level in LEVELS)],
            zip(labels, *map(figures, levels), strict=True),
        )
    )
    print(machine())
    rows = ([r.name, ", ".join(r.parameters), "no" if r.oracle is None else "yes"] for r in sorted(levels[0]))
    heading = "# RLVE's environments\n\nWritten by `python -m benchmarks.rlve`.\n\n"
    CATALOGUE.write_text(heading + table(["Environment", "Parameters", "Oracle"], rows), encoding="utf-8")


if __name__ == "__main__":
    main()
