"""Grading a reply's Python against tests or cases, neither of which it can reach."""

import math
import re
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from envyard.core.errors import UsageError, require
from envyard.grading.code_in_reply import functions_in, program_in
from envyard.grading.code_tests import prepared
from envyard.sandbox.jobs_sandbox import Ended, Job, run_jobs
from envyard.sandbox.processes import describe_exit

Checker = Callable[[str, str, str], object]

_IMPORTS_NUMPY = re.compile(r"^\s*(?:import|from) numpy\b", re.MULTILINE)
_FLOAT = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")
_SHOWN = 300  # characters of an input or an output


class CodeGrade(NamedTuple):
    """`feedback` tells of the first test that failed, and may show what that expected."""

    correct: bool
    passed: int
    total: int
    feedback: str

    def __bool__(self) -> bool:
        return self.correct


def grade_code(
    reply: str,
    *,
    tests: str | None = None,
    entry_point: str | None = None,
    prompt: str = "",
    cases: Sequence[tuple[str, str]] | None = None,
    checker: Checker | None = None,
    tolerance: float | None = None,
    seconds: float = 10,
    memory_mb: int = 2048,
) -> CodeGrade:
    """Run the reply's code in a sandbox: under `tests`, or as a program on each of the `cases`.

    `tests` are assertions, a `check(candidate)`, or tests for pytest or unittest. `prompt` is code that
    comes before the reply's, and whose helpers the tests may use. A case is an input and its output, which
    is compared word by word unless there is a `checker(input, expected, output)`. `tolerance` is for floats:
    by default 1e-6 in an output, and none in `assert a == b`. `seconds` are of CPU, for the tests or a case.
    """
    if (tests is None) == (cases is None):
        raise UsageError("Give grade_code either tests= or cases=.")
    if not seconds > 0:
        raise UsageError(f"seconds must be above 0, but is {seconds!r}.")
    code = program_in(reply) if tests is None else functions_in(reply, entry_point, prompt)
    if _IMPORTS_NUMPY.search(f"{code}\n{tests}"):
        require("numpy", "code")
    if tests is not None:
        return _under_tests(code, prompt, tests, entry_point, tolerance, seconds, memory_mb)
    if not cases or not all(len(case) == 2 and all(isinstance(text, str) for text in case) for case in cases):
        raise UsageError(f"cases must be pairs of texts, at least one, but is {cases!r:.200}.")

    def alike(_: str, expected: str, output: str) -> bool:
        return _same_words(expected, output, 1e-6 if tolerance is None else tolerance)

    return _on_cases(code, cases, checker or alike, seconds, memory_mb)


def _run(jobs: list[Job], memory_mb: int) -> tuple[Ended | None, str]:
    """The first job's end, and what limit the last one broke. A kill by anyone else is tried again."""
    limit = jobs[-1].seconds
    for _ in range(2):
        ended = run_jobs(jobs, memory_mb, patience=sum(job.seconds for job in jobs) + 1)
        if ended is None or ended[-1].seconds > 0.98 * limit:
            return (ended and ended[0]) or None, f"The program took more than {limit:g} s."
        has_lost_solution = b"program ended before" in ended[0].stdout and len(jobs) > 1
        if -signal.SIGKILL not in (ended[0].code, has_lost_solution and ended[-1].code):
            break
    assert ended
    return ended[0], ""


def _under_tests(
    code: str,
    prompt: str,
    source: str,
    entry_point: str | None,
    tolerance: float | None,
    seconds: float,
    memory_mb: int,
) -> CodeGrade:
    tests = prepared(source, tolerance)
    if "check" in tests.uncalled and not entry_point:
        raise UsageError(
            "The tests are a check(candidate). Name the function that it is to get, with entry_point=."
        )
    testing = Job("tests", (prompt, tests.compiled, entry_point, tests.uncalled), 2 * seconds + 1)
    ended, overdue = _run([testing, Job("functions", (prompt, code), seconds, is_heard=False)], memory_mb)
    passed, failed, calls = set[str](), dict[str, str](), None
    for line in (ended.stdout.decode(errors="replace") if ended else "").splitlines():
        kind, name, rest = [*line.split(" ", 2), "", ""][:3]
        if kind == "unfit":
            raise UsageError(f"The tests give the code something that is no plain data: {name} {rest}")
        if kind == "failed":
            number, _, why = rest.partition(" ")
            failed.setdefault(
                name, "\n".join([*source.splitlines()[int(number) - 1 : int(number)], why]).strip()
            )
        elif kind == "passed":
            passed.add(name)
        calls = name if kind == "calls" else calls
    if calls == "0" and not failed:
        raise UsageError("The tests pass without calling the code, so they would pass any reply.")
    correct = "all" in passed and not failed and not overdue
    own = (passed | set(failed)) - {"all"}
    total = max(1, tests.assertions + sum(not name.isdigit() for name in own))
    count = total if correct else min(len(passed - set(failed) - {"all"}), total - 1)
    why = overdue or next(iter(failed.values()), "The tests could not deal with what the program gave them.")
    return CodeGrade(correct, count, total, "All tests passed." if correct else f"A test failed: {why:.1000}")


def _on_cases(
    code: str, cases: Sequence[tuple[str, str]], checker: Checker, seconds: float, memory_mb: int
) -> CodeGrade:
    passed, feedback = 0, ""
    for number, (given, expected) in enumerate(cases, 1):
        job = Job("program", (code,), seconds, given.encode(errors="backslashreplace"))
        ended, why = _run([job], memory_mb)
        is_overdue = bool(why)
        if ended and not why:
            output = ended.stdout.decode(errors="replace")
            if ended.code:
                said = ended.stderr.decode(errors="replace")[-_SHOWN:]
                why = f"The program {describe_exit(ended.code)}.\n{said}"
            elif not _accepts(checker, given, expected, output):
                why = f"Expected:\n{expected[:_SHOWN]}\nGot:\n{output[:_SHOWN]}"
        passed += not why
        feedback = feedback or (why and f"Case {number} failed. Input:\n{given[:_SHOWN]}\n{why}")
        if is_overdue:  # the rest count as failed, or a slow program would hold up the run
            break
    return CodeGrade(passed == len(cases), passed, len(cases), feedback or "All tests passed.")


def _accepts(checker: Checker, given: str, expected: str, output: str) -> bool:
    """An output that makes the checker raise is wrong, provided that the expected one does not."""
    try:
        return bool(checker(given, expected, output))
    except Exception:
        checker(given, expected, expected)
        return False


def _same_words(expected: str, output: str, tolerance: float) -> bool:
    def same(wanted: str, word: str) -> bool:
        if wanted == word or not _FLOAT.fullmatch(wanted):
            return wanted == word
        is_number = _FLOAT.fullmatch(word) or re.fullmatch(r"[-+]?[0-9]{1,300}", word)
        return bool(is_number) and math.isclose(
            float(wanted), float(word), rel_tol=tolerance, abs_tol=tolerance
        )

    wanted, words = expected.split(), output.split()
    return wanted == words or (len(wanted) == len(words) and all(map(same, wanted, words)))
