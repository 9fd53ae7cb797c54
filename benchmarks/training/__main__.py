"""python -m benchmarks.training: on one thread, with the first step left out."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common import machine, table

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
QUIET = {"eval": {"every": 0}, "sample_every": 0}


def single_turn(words: int, ask: str, **settings: int) -> dict[str, Any]:
    task = {"env": str(HERE / "task.py"), "env_args": {"words": words, "ask": ask}, "tasks_per_step": 1}
    return task | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", **QUIET, **settings}


def step(trainer: str, config: dict[str, Any]) -> tuple[float, float]:
    """CPU seconds, and tokens in a rollout."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    with TemporaryDirectory() as folder:
        Path(folder, "train.json").write_text(json.dumps(config))
        command = [sys.executable, str(HERE / "step.py"), trainer, "train.json"]
        printed = subprocess.run(
            command, cwd=folder, env=variables, stdout=subprocess.PIPE, check=True
        ).stdout
    seconds, tokens = zip(*json.loads(printed.splitlines()[-1]), strict=True)
    return (seconds[-1] - seconds[0]) / (len(seconds) - 1), fmean(tokens[1:])


def main() -> None:
    tasks = {
        "A 70-token prompt, 8 replies of 8 tokens": single_turn(
            33, "Write a poem with these:", max_tokens=8, steps=5
        ),
        "A short prompt, 8 replies of 128 tokens": single_turn(
            1, "Write a long story about:", max_tokens=128, steps=3
        ),
    }
    rows = []
    for name, config in tasks.items():
        (theirs, their_tokens), (ours, tokens) = step("plain", config), step("envyard", config)
        seconds = f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}"
        rows.append([name, *seconds, f"{their_tokens:.0f} and {tokens:.0f}"])
    header = ["Task", "Plain TRL's seconds", "envyard's", "Times faster", "Tokens in a rollout"]
    print(machine(), table(header, rows), sep="\n\n")


main()
