"""python -m benchmarks.learning FOLDER [AIME_FILE]: trains the CPU configs, one on each core, and tabulates.

A run that is already in the folder is resumed. Without a file of problems, aime loads them from the hub.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from time import monotonic
from typing import Any

import envyard as ey
from benchmarks.common import machine, table
from envyard.modules.configs import read_config
from envyard.runs.curves import read_metrics
from envyard.runs.store import read_metadata

HERE = Path(__file__).parent
EXPERIMENTS = HERE.parents[1] / "experiments"
FROZEN_GROUPS = 80  # ten of the curriculum's checks


def shipped(name: str, **changes: Any) -> dict[str, Any]:
    return read_config(EXPERIMENTS / f"{name}.toml") | changes


def learning() -> dict[str, dict[str, Any]]:
    lamp, curriculum = shipped("gym_games/train_lamp"), shipped("gym_games/train_curriculum")
    true_rewards = lamp["eval"] | {"env": "gym-games", "env_args": lamp["env_args"]}
    control = {"env": str(HERE / "shuffled.py"), "eval": true_rewards}
    return {
        "curriculum": curriculum,
        "mixed": shipped("gym_games/train_mixed"),
        **{f"lamp-seed-{seed}": lamp | {"seed": seed} for seed in range(3)},
        "lamp-shuffled-rewards": lamp | control,
    }


def two_steps(aime_file: list[str]) -> dict[str, dict[str, Any]]:
    configs = {name: shipped(f"{name}/train_cpu") for name in ("appworld_tasks", "rlve", "aime")}
    if aime_file:
        configs["aime"]["env_args"]["path"] = str(Path(aime_file[0]).absolute())
    return configs | {"verifiers-v0": configs["aime"] | {"env": str(HERE / "copying_v0.py"), "env_args": {}}}


def train(folder: Path, config: dict[str, Any]) -> None:
    timing, file = folder.with_suffix(".minutes"), folder.with_suffix(".json")
    if not timing.exists():
        began = monotonic()
        file.write_text(json.dumps(config))
        arguments = ["--resume", folder] if (folder / "training.json").exists() else [file, "-o", folder]
        with open(folder.with_suffix(".log"), "a") as log:
            command = [sys.executable, "-m", "envyard", "train", *map(str, arguments)]
            subprocess.run(command, stdout=log, stderr=log, check=True)
        timing.write_text(str((monotonic() - began) / 60))


def frozen(folder: Path, config: dict[str, Any]) -> str:
    """The untrained model under the same curriculum."""
    summary = ey.evaluate(
        config["env"],
        f"local:{config['model']}",
        env_args=config["env_args"],
        split="train",
        adaptive=True,
        num_examples=FROZEN_GROUPS,
        rollouts_per_example=config["group_size"],
        max_tokens=config["max_tokens"],
        temperature=1.0,
        seed=0,
        progress=False,
        resume=folder if folder.exists() else None,
        output_dir=None if folder.exists() else folder,
    ).summary
    return f"Frozen, after {FROZEN_GROUPS} groups: success {summary.avg_reward:.2f}, {summary.levels}.\n"


def best_constant(config: dict[str, Any]) -> float:
    """The best held-out success of always saying one word, even with a word of its own for each game."""

    def success(side: str, kind: str) -> float:
        run = ey.evaluate(
            "gym-games",
            lambda messages: side if "lamp" in messages[1]["content"] else kind,
            env_args=config["env_args"],
            num_examples=config["eval"]["num_examples"],
            save=False,
            progress=False,
        )
        return run.summary.avg_metrics["success"]

    return max(success(*words) for words in product(("left", "right"), ("animal", "food")))


def held_out(run: Path) -> str:
    summary = read_metadata(run).summary
    assert summary is not None
    interval = summary.metric_ci95["success"] or ()
    return "{:.2f} ({:.2f} to {:.2f})".format(summary.avg_metrics["success"], *interval)


def steps_of(folder: Path) -> list[dict[str, Any]]:
    return [line for line in read_metrics(folder) if "time/step" in line]


def cost(folder: Path) -> list[object]:
    steps, minutes = steps_of(folder), float(folder.with_suffix(".minutes").read_text())
    share = sum(step["time/envyard"] for step in steps) / sum(step["time/step"] for step in steps)
    return [len(steps), f"{minutes:.1f}", f"{share:.1%}"]


def learning_row(folder: Path, config: dict[str, Any]) -> list[object]:
    first, *_, last = sorted((folder / "evals").iterdir())
    level = max(value for key, value in steps_of(folder)[-1].items() if key.startswith("level/"))
    return [held_out(first), held_out(last), f"{best_constant(config):.2f}", f"{level:g}", *cost(folder)]


def two_steps_row(folder: Path) -> list[object]:
    keys = ("played/reward", "played/error_rate", "grad_norm")
    return [*(", ".join(f"{step[key]:.2f}" for step in steps_of(folder)) for key in keys), *cost(folder)]


def main(folder: Path, aime_file: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    learners, others = learning(), two_steps(aime_file)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {name: pool.submit(train, folder / name, each) for name, each in (others | learners).items()}
        control = pool.submit(frozen, folder / "frozen", learners["curriculum"])
        for job in jobs.values():
            job.result()
    costs = ["Steps", "Minutes", "envyard's share"]
    rows = [[name, *learning_row(folder / name, config)] for name, config in learners.items()]
    print(machine(), table(["Run", "Before", "After", "Best constant", "Level", *costs], rows), sep="\n\n")
    print(control.result())
    rows = [[name, *two_steps_row(folder / name)] for name in others]
    print(table(["Module", "Rewards", "Errors", "Gradient norms", *costs], rows))


main(Path(sys.argv[1]).absolute(), sys.argv[2:3])
