"""Grades every case with one grader, and prints each verdict and its CPU seconds as JSON."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

Grader = Callable[[str, str], bool]


def envyard() -> Grader:
    import envyard as ey

    return lambda completion, gold: ey.grade_math(completion, gold).correct


def math_verify() -> Grader:
    from math_verify import parse, verify

    return lambda completion, gold: bool(verify(parse(f"\\boxed{{{gold}}}"), parse(completion)))


def skyrl(strict_box: bool) -> Grader:
    from skyrl_gym.envs.aime.utils import compute_score

    return lambda completion, gold: bool(compute_score(completion, gold, strict_box_verify=strict_box)["acc"])


GRADERS: dict[str, Callable[[], Grader]] = {
    "envyard": envyard,
    "math-verify": math_verify,
    "skyrl-gym": lambda: skyrl(False),
    "skyrl-gym, strict box": lambda: skyrl(True),
}


def helpers_cpu() -> float:
    """Of this process's children, to the nanosecond. Linux only."""
    pids = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    return sum(time.clock_gettime((~int(pid) << 3) | 2) for pid in pids)


def main(name: str, cases: str) -> None:
    grade = GRADERS[name]()
    grade(r"\boxed{(y+1)^2}", "y^2+2y+1")
    start_up, results = time.process_time() + helpers_cpu(), []
    for case in map(json.loads, Path(cases).read_text(encoding="utf-8").splitlines()):
        before, began = helpers_cpu(), time.process_time()
        verdict = grade(case["completion"], case["gold"])
        results.append([verdict, time.process_time() - began + helpers_cpu() - before])
    print(json.dumps({"start_up": start_up, "results": results}))


if __name__ == "__main__":
    main(*sys.argv[1:])
