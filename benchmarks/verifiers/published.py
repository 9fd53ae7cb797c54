"""Plays published Verifiers modules in envyard and in `vf-eval`, with the same scripted replies.

    python -m benchmarks.verifiers.published FOLDER [MODULE ...]

FOLDER holds the checkouts that benchmarks/published/choice.py names. Read a module before you run it.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import replace

from benchmarks.common import machine, table
from benchmarks.published import student
from benchmarks.published.choice import Published, chosen, stay_on_this_machine
from envyard.modules.find import find
from envyard.modules.module import Module
from envyard.modules.venvs import interpreter_for
from envyard.modules.verifiers.releases import AS_TIED, releases
from envyard.util.errors import UsageError, one_line

sys.path.append(str(Path(__file__).parents[2] / "tests"))
support, tools = map(import_module, ("support", "bridges.vf_tools"))

TASKS = 3
AGENTS = {"code_golf": ["golfer"], "kuhn_poker": ["player0", "player1"]}


class Outcome(NamedTuple):
    release: str = ""
    rewards: list[float] = []
    cause: str = ""


def _run(command: list[Any], folder: str, paths: list[Any]) -> tuple[list[Any], str]:
    """The rows that it saved, and its last words."""
    env = tools.offline([os.environ["PYTHONPATH"], *paths])
    options: dict[str, Any] = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL, "text": True}
    done = subprocess.run(["timeout", "600", *map(str, command)], capture_output=True, **options)
    files = [*Path(folder).rglob("results.jsonl"), *Path(folder).rglob("traces.jsonl")]
    rows = [json.loads(line) for file in files[:1] for line in file.read_bytes().splitlines()]
    return rows, one_line((done.stderr or done.stdout).strip().rpartition("\n")[2], 240)


def in_envyard(module: Module, url: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *support.COMMAND,
            "eval",
            module.root,
            "-m",
            "scripted",
            "-b",
            url,
            "-n",
            TASKS,
            "-o",
            "run",
        ]
        rows, said = _run(command, folder, [])
        if not rows or any(row["error"] for row in rows):
            return Outcome(
                cause=next((one_line(r["error"]["message"], 240) for r in rows if r["error"]), said)
            )
        release = json.loads(Path(folder, "run/metadata.json").read_text())["version_info"]["verifiers"]
    return Outcome(release, sorted(row["reward"] for row in rows))


def in_verifiers(published: Published, module: Module, release: str, url: str) -> Outcome:
    try:
        program = Path(interpreter_for(replace(module, verifiers=release))).with_name("vf-eval")
    except UsageError as error:
        return Outcome(cause=one_line(error, 240))
    command = [program, module.top.stem, "-m", "scripted", "-n", TASKS, "-r", 1]
    if release == "0.4.0":
        command += ["--no-push", "--no-rich", "--output-dir", "out", "--client.base-url", url]
        command += ["--client.api-key-var", "NO_KEY"]
        for agent in AGENTS.get(published.name, ["agent"]):
            command += [f"--env.{agent}.runtime.type", "subprocess"]
    else:
        command += ["-b", url, "-k", "NO_KEY", "-s"]
    with tempfile.TemporaryDirectory() as folder:
        rows, said = _run(command, folder, [module.top.parent])
    if not rows or any(row.get("error") or row.get("errors") or row.get("ok") is False for row in rows):
        return Outcome(cause="A rollout failed." if rows else said)
    return Outcome(release, sorted(map(_reward, rows)))


def _reward(row: dict[str, Any]) -> float:
    if "traces" not in row:
        return float(row["reward"])
    each = (filter(None, trace["rewards"].values()) for trace in row["traces"])
    return fmean(sum(reward["score"] * reward["weight"] for reward in rewards) for rewards in each)


def compare(published: Published) -> tuple[str, Outcome, Outcome]:
    """Verifiers plays under the release that envyard chose; or, if envyard failed, under each in turn."""
    module, endpoint = find(published.folder), support.Endpoint()
    endpoint.script = tools.in_full(partial(student.reply, published.name))
    ours, theirs = in_envyard(module, endpoint.url), Outcome()
    for release in [ours.release] if ours.release else filter(AS_TIED.__ne__, releases([module])):
        if (theirs := in_verifiers(published, module, release, endpoint.url)).rewards:
            break
    endpoint.close()
    print(published.name, ours, theirs, file=sys.stderr, flush=True)
    return published.name, ours, theirs


def verdict(ours: Outcome, theirs: Outcome) -> str:
    if not (ours.rewards and theirs.rewards):
        return "envyard alone" if ours.rewards else "Verifiers alone" if theirs.rewards else "neither"
    pairs = zip(ours.rewards, theirs.rewards, strict=False)
    if len(ours.rewards) != len(theirs.rewards) or not all(math.isclose(*pair) for pair in pairs):
        return "different"
    return "equal" if any(ours.rewards) else "equal, all 0"


def main() -> None:
    root, *only = sys.argv[1:]
    stay_on_this_machine(Path(root))
    with ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(compare, (m for m in chosen(Path(root).resolve()) if m.name in only or not only))
        )
    verdicts = [verdict(ours, theirs) for _, ours, theirs in results]
    rows = (
        (
            name,
            ours.release or theirs.release,
            said,
            ours.cause or theirs.cause or " ".join(f"{r:.3g}" for r in ours.rewards),
        )
        for (name, ours, theirs), said in zip(results, verdicts, strict=True)
    )
    print(table(["Module", "Release", "Scored by", "Rewards, or the cause"], rows))
    scored = [ours for _, ours, theirs in results if theirs.rewards]
    print(f"{len(results)} chosen; Verifiers scores {len(scored)}; of those envyard scores", end=" ")
    print(f"{sum(bool(ours.rewards) for ours in scored)}; equal and not all 0: {verdicts.count('equal')}.")
    print(machine())


if __name__ == "__main__":
    main()
