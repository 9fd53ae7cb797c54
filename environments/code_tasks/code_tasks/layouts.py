"""From a row of a published dataset to a problem: its question, its tests and its reference."""

import ast
import hashlib
import json
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

Row = dict[str, Any]

# HumanEval+ has inputs only. What is expected is what the reference gives, which runs beside the tests.
FROM_INPUTS = """\
import copy, json
reference = {{}}
exec({reference!r}, reference)
inputs = json.loads({inputs!r})
def expected(arguments):
    return reference[{name!r}](*copy.deepcopy(arguments))
"""
SAME = "assert candidate(*arguments) == expected(arguments)"
IS_A_ROOT = "assert abs(poly(*arguments, candidate(*arguments))) <= {tolerance}"  # there are several
# APPS keeps a call's result as JSON, in which a tuple is a list. Some results are in a list of one.
CALLS = """\
import json
nan, inf = float("nan"), float("inf")
def like(expected, result):
    result = json.loads(json.dumps(result))
    return [result] if [result] == expected or (type(expected) is list and type(result) is float) else result
"""


@dataclass
class Problem:
    name: str
    question: str
    reference: str | None
    grading: dict[str, Any]  # arguments of ey.grade_code
    visible: dict[str, Any]  # those that differ for the tests that the model may hear of

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.question, self.grading]).encode()).hexdigest()[:16]


def problem_of(row: Row) -> Problem | None:
    """None if it has no tests."""
    name = str(_first(row, "task_id", "problem_id", "id", "name") or "")
    if _first(row, "test_list", "assertion"):
        return _mbpp(name, row)
    if row.get("entry_point") and _first(row, "test", "base_input"):
        return _humaneval(name, row)
    if any(column in row for column in (*CASE_COLUMNS, "inputs")):
        return _input_output(name, row)
    raise ValueError(
        f"it has no tests (found: {', '.join(row)}). Give it test and entry_point, as in HumanEval; "
        "test_list, as in MBPP; or input_output, as in APPS."
    )


def _first(row: Row, *columns: str) -> Any:
    return next((row[column] for column in columns if row.get(column) not in (None, "", [])), None)


def _text(row: Row, *columns: str) -> str:
    if not isinstance(text := _first(row, *columns), str):
        raise ValueError(f'it has no "{columns[0]}" that is text (found: {", ".join(row)}).')
    return text


def _parsed(value: Any) -> Any:
    """Some files hold a list or a table as JSON text."""
    return (
        json.loads(value, parse_int=lambda digits: int(Decimal(digits)))
        if isinstance(value, str) and value
        else value
    )


def _humaneval(name: str, row: Row) -> Problem:
    prompt, entry_point = _text(row, "prompt"), _text(row, "entry_point")
    reference = row.get("canonical_solution") and prompt + row["canonical_solution"]
    grading: dict[str, Any] = {"prompt": prompt, "entry_point": entry_point}
    if row.get("base_input"):
        inputs, tolerance = (
            _parsed(row["base_input"]) + list(_parsed(row.get("plus_input")) or ()),
            row.get("atol"),
        )
        tolerance = float(tolerance or 0) or 1e-6
        test = IS_A_ROOT.format(tolerance=tolerance) if entry_point == "find_zero" else SAME

        def tests(inputs: list[Any]) -> str:
            head = FROM_INPUTS.format(reference=reference, inputs=json.dumps(inputs), name=entry_point)
            parts = min(10, len(inputs))
            told = f"{test}, repr(arguments)[:200]"
            return head + "".join(
                f"for arguments in inputs[{at}::{parts}]:\n    {told}\n" for at in range(parts)
            )

        _text(row, "canonical_solution")
        grading |= {"tests": tests(inputs), "tolerance": tolerance, "seconds": 30}
        visible = tests(inputs[:1])
    else:
        grading["tests"] = _text(row, "test")
        visible = _first_assertion(grading["tests"])
    question = f"Complete this function:\n\n```python\n{prompt.strip()}\n```"
    if not re.search(rf"def {re.escape(entry_point)}\b", prompt):  # it is prose, and no code
        question, reference, grading["prompt"] = prompt, row.get("canonical_solution"), ""
    return Problem(name, question, reference, grading, {"tests": visible})


def _first_assertion(tests: str) -> str:
    """The tests, with `check` cut off after the first that calls the candidate."""
    if len(tests) > 100_000:
        return tests
    tree = ast.parse(tests)
    for check in (node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "check"):
        calls = (
            at for at, node in enumerate(check.body) if re.search(r"assert.*candidate", ast.unparse(node))
        )
        check.body = check.body[: next(calls, len(check.body)) + 1]
    return ast.unparse(tree)


def _mbpp(name: str, row: Row) -> Problem:
    assertions = _parsed(row.get("test_list")) or row["assertion"].strip().splitlines()
    setup = "\n".join([*(_parsed(row.get("test_imports")) or ()), row.get("test_setup_code") or ""])
    reference = _first(row, "code", "canonical_solution")
    called = re.findall(r"(?<![.\w])(\w+)\s*\(", assertions[0])
    own = (each for each in called if re.search(rf"^def\s+{each}\b", reference or "", re.MULTILINE))
    everything = row.get("test") or "\n".join([*assertions, *(_parsed(row.get("challenge_test_list")) or ())])
    grading = {"tests": f"{setup}\n{everything}", "entry_point": row.get("entry_point") or next(own, None)}
    # One test shows the function's name and arguments. The others stay hidden, or a table of them would pass.
    example = f"{setup}\n{assertions[0]}".strip()
    question = _text(row, "text", "prompt").strip()
    question += f"\n\nIt must pass tests such as this:\n\n```python\n{example}\n```"
    return Problem(name, question, reference, grading, {"tests": example})


CASE_COLUMNS = (
    *("public_tests", "public_test_cases", "examples", "input_output"),
    *("private_tests", "generated_tests", "official_tests", "tests", "test_cases"),
)


def _input_output(name: str, row: Row) -> Problem | None:
    tables = [_parsed(row[column]) for column in CASE_COLUMNS if row.get(column)] + [row] * ("inputs" in row)
    pairs = [pair for table in tables for pair in _pairs(table)]
    if not pairs:
        return None
    question = _text(row, "question", "description", "problem", "prompt", "question_content")
    if starter := row.get("starter_code"):
        question += f"\n\nStart from this:\n\n```python\n{starter.strip()}\n```"
    function = next(
        (table["fn_name"] for table in tables if isinstance(table, dict) and table.get("fn_name")), None
    )
    if function:
        tests = [f"assert like({wanted!r}, candidate(*{given!r})) == {wanted!r}\n" for given, wanted in pairs]
        grading = {"tests": CALLS + "".join(tests), "entry_point": function, "tolerance": 1e-6}
        grading["prompt"] = "from typing import *"
        return Problem(name, question, _reference(row), grading, {"tests": CALLS + tests[0]})
    cases = [(_lines(given), _lines(expected)) for given, expected in pairs]
    question += "\n\nRead from standard input, and write to standard output."
    return Problem(name, question, _reference(row), {"cases": cases}, {"cases": cases[:1]})


def _pairs(table: Any) -> list[tuple[Any, Any]]:
    """From two lists in a table, or from a list of tables or of pairs."""
    if isinstance(table, dict):
        lists = (_parsed(_first(table, f"{side}s", side)) or [] for side in ("input", "output"))
        return list(zip(*lists, strict=True))
    return [(each["input"], each["output"]) if isinstance(each, dict) else (*each,) for each in table or ()]


def _lines(value: Any) -> str:
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)


def _reference(row: Row) -> str | None:
    solutions = _parsed(row.get("solutions")) or [_first(row, "solution", "canonical_solution", "code")]
    if isinstance(solutions, dict):  # as in CodeContests, where 3 is Python 3
        pairs = zip(solutions["language"], solutions["solution"], strict=True)
        solutions = [code for language, code in pairs if language == 3]
    return next(iter(solutions), None)
