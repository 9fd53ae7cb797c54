"""Prints the tables of docs/grading.md."""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import median

from benchmarks.common import machine, peer_bin, table
from benchmarks.grader.graders import GRADERS
from benchmarks.grader.replay import replayed_score

PARTS = {"AIME": "aime24", "MATH": "math500", "HardVerify": "HardVerify"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", help="JSON lines with source, gold, completion and correct")
    path = parser.parse_args().cases
    cases = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    python = peer_bin("math-verify==0.9.0", "skyrl-gym", "msgspec") / "python"
    rows, costs = [], {}
    for name in GRADERS:
        command = [str(python), "-P", str(Path(__file__).with_name("graders.py")), name, path]
        graded = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        results = list(zip(cases, graded["results"], strict=True))
        row = [name]
        for source in PARTS.values():
            part = [(case["correct"], verdict) for case, (verdict, _) in results if source in case["source"]]
            row.append(f"{sum(a == b for a, b in part)}/{len(part)} ({part.count((False, True))})")
        real = [cpu for case, (_, cpu) in results if PARTS["HardVerify"] not in case["source"]]
        costs[name] = median(real), sum(real)
        rows.append(
            [*row, f"{1e3 * median(real):.3f} ms", f"{sum(real):.2f} s", f"{graded['start_up']:.1f} s"]
        )
    print(table(["Grader", *PARTS, "Median CPU", "Total CPU", "Start-up"], rows))
    ratios = [theirs / ours for ours, theirs in zip(costs["envyard"], costs["math-verify"], strict=True)]
    print(f"Share of math-verify's CPU: 1/{ratios[0]:.0f} at the median, 1/{ratios[1]:.1f} in total.\n")
    scores = []
    for source in sorted({case["source"] for case in cases if PARTS["AIME"] in case["source"]}):
        own = [case for case in cases if case["source"] == source]
        scores.append([source.rpartition("/")[2], sum(case["correct"] for case in own), replayed_score(own)])
    print(table(["Model", "Recorded, of 30", "Replayed through envyard eval aime"], scores))
    print(machine())


if __name__ == "__main__":
    main()
