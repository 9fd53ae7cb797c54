"""python -m benchmarks.training [COMMIT]: on one thread, with the first step left out."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common import machine, table
from envyard.modules.configs import read_config

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
QUIET = {"eval": {"every": 0}, "sample_every": 0}


def single_turn(words: int, ask: str, **settings: int) -> dict[str, Any]:
    task = {"env": str(HERE / "task.py"), "env_args": {"words": words, "ask": ask}, "tasks_per_step": 1}
    return task | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", **QUIET, **settings}


def step(trainer: str, config: dict[str, Any], root: Path = ROOT) -> tuple[float, float]:
    """CPU seconds, and tokens in a rollout."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{root / 'src'}{os.pathsep}{ROOT}"}
    with TemporaryDirectory() as folder:
        Path(folder, "train.json").write_text(json.dumps(config))
        command = [sys.executable, str(HERE / "step.py"), trainer, "train.json"]
        printed = subprocess.run(
            command, cwd=folder, env=variables, stdout=subprocess.PIPE, check=True
        ).stdout
    seconds, tokens = zip(*json.loads(printed.splitlines()[-1]), strict=True)
    return (seconds[-1] - seconds[0]) / (len(seconds) - 1), fmean(tokens[1:])


def main(commit: str = "8d370ea") -> None:
    tasks = {
        "A 70-token prompt, 8 replies of 8 tokens": single_turn(
            33, "Write a poem with these:", max_tokens=8, steps=5
        ),
        "A short prompt, 8 replies of 128 tokens": single_turn(
            1, "Write a long story about:", max_tokens=128, steps=3
        ),
    }
    pairs = {
        (name, "plain TRL"): (step("plain", each), step("envyard", each)) for name, each in tasks.items()
    }
    with TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
        old, new = (
            step(
                "envyard",
                read_config(root / "experiments/gym_games/train_lamp.toml") | QUIET | {"steps": 4},
                root,
            )
            for root in (Path(folder), ROOT)
        )
        pairs["The lamp game", f"envyard at {commit}"] = old, new
    rows = [
        [
            *names,
            f"{theirs:.1f}",
            f"{ours:.1f}",
            f"{theirs / ours:.1f}",
            f"{their_tokens:.0f} and {tokens:.0f}",
        ]
        for names, ((theirs, their_tokens), (ours, tokens)) in pairs.items()
    ]
    header = ["Task", "Beside", "Its seconds", "envyard's", "Times faster", "Tokens in a rollout"]
    print(machine(), table(header, rows), sep="\n\n")


main(*sys.argv[1:])
