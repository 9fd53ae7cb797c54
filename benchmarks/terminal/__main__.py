"""python -m benchmarks.terminal BASE_IMAGE HARBOR TASK...

Copies of the tasks are made to work offline, on a local image that has pytest. Harbor, whose program is
HARBOR, plays the first two. Run it as root on an idle machine, after reading the tasks.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import envyard as ey
from benchmarks.code.workspaces import busy_seconds
from benchmarks.common import machine, table

DOWNLOADS = re.compile(r"^(apt-get |apt |curl |source \$HOME|uv (init|add|pip)).*\n", re.MULTILINE)
RUNNER = re.compile(r"(uvx(\s|\\|--with \S+)*|uv run )pytest( --ctrf \S+)?")
OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def offline_copy(task: Path, into: Path, base: str) -> Path:
    copy = Path(shutil.copytree(task, into / task.name))
    tests, recipe = copy / "tests/test.sh", copy / "environment/Dockerfile"
    tests.write_text(script := RUNNER.sub("python3 -m pytest", DOWNLOADS.sub("", tests.read_text())))
    assert not re.search(r"curl|wget|\buvx?\b", re.sub(r"#.*", "", script)), script
    recipe.write_text(re.sub(r"(?m)^FROM .*", f"FROM {base}", recipe.read_text()))
    return copy


def ours(task: Path, solves: bool, trials: int = 1) -> tuple[float | None, str]:
    model = "oracle" if solves else lambda messages: "Done."
    arguments = {"env_args": {"path": str(task)}, "rollouts_per_example": trials, "concurrency": 1}
    first = ey.evaluate("terminal-tasks", model, save=False, progress=False, **arguments).rollouts[0]  # type: ignore[arg-type]
    return first.reward, first.notes.get("isolation") or str(first.error)


def harbors(harbor: str, task: Path, solves: bool, trials: int = 1) -> float:
    """Harbor sends telemetry by default, so it runs with no network but loopback."""
    with TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(task, Path(folder, task.name)))
        (copy / "environment/docker-compose.yaml").write_text("services:\n  main:\n    network_mode: none\n")
        command = [harbor, "run", "-p", str(copy), "-e", "podman", "-a", "oracle" if solves else "nop"]
        command += ["-k", str(trials), "-n", "1", "-o", f"{folder}/jobs"]
        confine = [
            "unshare",
            "--net",
            "sh",
            "-c",
            'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"',
            "sh",
        ]
        path = {"PATH": f"{Path(harbor).parent}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run([*confine, *command], env=os.environ | OFFLINE | path, stdout=sys.stderr, check=True)
        result = json.loads(next(Path(folder).glob("jobs/*/*/result.json")).read_text())
    assert result["verifier_result"], result["exception_info"]
    return float(result["verifier_result"]["rewards"]["reward"])


def seconds_each(play: Callable[[int], object], more: int) -> float:
    """The whole machine's CPU time for one more trial."""
    marks = [busy_seconds()]
    for trials in (1, 1 + more):
        play(trials)
        marks.append(busy_seconds())
    return (marks[2] - 2 * marks[1] + marks[0]) / more


def main(base: str, harbor: str, *tasks: str) -> None:
    rows = []
    with TemporaryDirectory() as folder:
        copies = [offline_copy(Path(task), Path(folder), base) for task in tasks]
        for number, task in enumerate(copies):
            (solved, isolation), (idle, _) = ours(task, True), ours(task, False)
            theirs = [harbors(harbor, task, solves) for solves in (True, False) if number < 2]
            rows.append([task.name, solved, idle, isolation, " and ".join(map(str, theirs))])
        own = seconds_each(lambda trials: ours(copies[0], True, trials), 20)
        other = seconds_each(lambda trials: harbors(harbor, copies[0], True, trials), 2)
    print(machine(), table(["Task", "Solution", "Nothing", "Isolation", "Harbor's"], rows), sep="\n\n")
    print(
        f"CPU for a trial of {copies[0].name}: {own:.2f} s, and Harbor's {other:.1f} s: 1/{other / own:.0f}."
    )


main(*sys.argv[1:])
