"""python graders.py GRADER FILE: grades the references; prints the passes and CPU seconds for each."""

import gzip
import json
import sys
from collections.abc import Callable
from typing import Any

import psutil

Row = dict[str, Any]


def cpu_seconds() -> float:
    """Of this process and all below it, living or reaped."""
    return float(
        sum(sum(each.cpu_times()[:4]) for each in [psutil.Process(), *psutil.Process().children(True)])
    )


def envyard(rows: list[Row]) -> Callable[[Row], bool]:
    import envyard as ey

    return lambda row: ey.grade_code(row["code"], tests=row["test"], entry_point=row["entry_point"]).correct


def human_eval(rows: list[Row]) -> Callable[[Row], bool]:
    from human_eval.execution import check_correctness

    return lambda row: bool(check_correctness(row, row["canonical_solution"], 3.0)["passed"])


def evalplus(rows: list[Row], inputs: tuple[str, ...] = ("base_input",)) -> Callable[[Row], bool]:
    """On HumanEval+'s copy of the original inputs. The expected results are worked out beforehand."""
    from evalplus.eval import untrusted_check
    from evalplus.gen.util import trusted_exec

    for row in rows:
        row["inputs"] = [each for column in inputs for each in row[column]]
        row["expected"], row["times"] = trusted_exec(row["code"], row["inputs"], row["entry_point"], True)
    columns = ("code", "inputs", "entry_point", "expected", "atol", "times")
    return lambda row: bool(untrusted_check("humaneval", *(row[name] for name in columns), True)[0] == "pass")


def evalplus_whole(rows: list[Row]) -> Callable[[Row], bool]:
    return evalplus(rows, ("base_input", "plus_input"))


def read(file: str) -> list[Row]:
    with gzip.open(file) as lines:
        rows = list(map(json.loads, lines))
    return [row | {"code": row["prompt"] + row["canonical_solution"]} for row in rows]


if __name__ == "__main__":
    rows = read(sys.argv[2])
    grade = globals()[sys.argv[1]](rows)
    grade(rows[0])
    began, passed = cpu_seconds(), sum(map(grade, rows))
    print(json.dumps([passed, (cpu_seconds() - began) / len(rows)]))
