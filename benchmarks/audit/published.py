"""Checks published Verifiers modules, and holds each error against its label.

    python -m benchmarks.audit.published FOLDER [MODULE ...]

FOLDER holds the checkouts that benchmarks/published/choice.py names. Read a module before you run it.
"""

import json
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.common import machine, table
from benchmarks.published.choice import Published, chosen, stay_on_this_machine

LABELS = tomllib.loads(Path(__file__).with_name("labels.toml").read_text("utf-8"))
OF_FILES = ("packaging", "duplicates", "overlap", "answer-in-prompt")  # mostly of the stand-in rows
UNCHECKED = "There is no reference reply"  # which claims no fault


def report_on(module: Published) -> dict[str, Any] | None:
    """None if it does not load here."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "envyard", "check", str(module.folder), "--json"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(module.name, done.stdout.strip() or done.stderr[-300:], file=sys.stderr, flush=True)
    return dict(json.loads(done.stdout)) if done.stdout else None


def main() -> None:
    root, *only = sys.argv[1:]
    stay_on_this_machine(Path(root))
    modules = [module for module in chosen(Path(root).resolve()) if module.name in only or not only]
    with ThreadPoolExecutor(2) as pool:
        reports = {
            m.name: report for m, report in zip(modules, pool.map(report_on, modules), strict=True) if report
        }
    rows = []
    for name, report in reports.items():
        for finding in report["findings"]:
            if finding["check"] not in OF_FILES and not finding["detail"].startswith(UNCHECKED):
                is_true, why = LABELS.get(name, {}).get(
                    finding["check"], ("no label", finding["detail"][:200])
                )
                rows.append((name, finding["severity"], finding["check"], is_true, why))
    print(table(["Module", "Severity", "Check", "True", "Why"], rows))
    failed = {name for name, severity, *_ in rows if severity == "error"}
    rightly = {name for name, severity, _, is_true, _ in rows if severity == "error" and is_true is True}
    print(f"{len(reports)} modules load; {len(failed)} fail, {len(failed - rightly)} with no true error.")
    print(machine())


if __name__ == "__main__":
    main()
