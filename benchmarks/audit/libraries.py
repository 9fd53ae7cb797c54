"""Checks all of Reasoning Gym as it comes and all of RLVE, and lists the findings by kind."""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.common import machine, table

SUITES = {
    "reasoning-gym": [str(Path(__file__).with_name("unwrapped.py"))],
    "rlve": ["rlve", "-a", '{"environments": "all"}'],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save each suite's findings, with their proofs")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for suite, arguments in SUITES.items():
        began = time.monotonic()
        command = [sys.executable, "-m", "envyard", "check", *arguments, "--json", "--max-seconds=3600"]
        said = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
        (folder / f"{suite}.json").write_bytes(said)
        report, kinds = json.loads(said), defaultdict(set)
        for finding in report["findings"]:
            kinds[finding["severity"], finding["check"]].add(finding["task"]["tags"]["env"])
        print(f"{suite}: {report['episodes']:,} episodes in {time.monotonic() - began:.0f} s\n")
        rows = ([*kind, len(names), ", ".join(sorted(names))] for kind, names in sorted(kinds.items()))
        print(table(["Severity", "Check", "Count", "Environments"], rows), flush=True)
    print(machine())


if __name__ == "__main__":
    main()
