"""The right answer that a task's row may hold, read in each of the ways that rows keep it."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import permutations
from typing import Any

from envyard.audit.formats import answer_span, fenced_in, is_code, prompt_text
from envyard.core.types import Task

Reading = Callable[[Task], str | None]

_KEYS = (
    *("canonical_solution", "reference_solution", "solution", "reference", "code"),
    *("answer", "ground_truth", "gold", "target", "expected", "label"),
)
_COUNTDOWN = re.compile(r"numbers:? \[?((?:\d{1,4},? (?:and )?){2,3}\d{1,4})\b\D{1,80}(\d{1,6})\b")
_NOT_A_PLAIN_ANSWER = re.compile(
    r"\b(code|program|function|script|SQL|query|regex|expression|equation|JSON|YAML|summar\w+|story|poem|"
    r"essay|proof|moves?|format|tags?)\b",
    re.IGNORECASE,
)


def data_in(text: str) -> dict[Any, Any] | list[Any] | None:
    """Read a text that is a list or an object, in JSON or in Python."""
    for read in (json.loads, ast.literal_eval) if text.lstrip()[:1] in ("[", "{") else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(data := read(text.strip()), dict | list):
                return data
    return None


def is_structured(text: str) -> bool:
    """Tell whether a text is an object or a list of them, as a specification is."""
    data = data_in(text)
    return isinstance(data, dict) or any(isinstance(item, dict) for item in data or ())


def reference_of(task: Task) -> str | None:
    """Give the row's answer; or else a field of its `info` that is named like one."""
    if task.answer not in (None, ""):
        return json.dumps(task.answer) if isinstance(task.answer, dict) else str(task.answer)
    tables = [task.info, *task.info.values()] if isinstance(task.info, dict) else []
    fields = (table.get(key) for key in _KEYS for table in tables if isinstance(table, dict))
    return next((str(each) for each in fields if isinstance(each, str | int | float) and each != ""), None)


def _whole(task: Task) -> str | None:
    """Give the reference, under the head that the prompt gives it if it is only a function's body."""
    reference, prompt = reference_of(task), prompt_text(task.prompt)
    heads = [*fenced_in(prompt), prompt] if reference and reference.startswith("    ") else []
    return next((code for head in heads if is_code(code := f"{head.rstrip()}\n{reference}")), reference)


def _inner(task: Task) -> str | None:
    """Give the final answer of a worked solution, or the first of several accepted answers."""
    if (text := _whole(task)) is None or is_code(text):
        return text
    if (data := data_in(text)) is None:
        return text[slice(*span)] if (span := answer_span(text, None)) else text
    value: Any = data
    while value and isinstance(value, dict | list):
        value = value[0] if isinstance(value, list) else _named_like_an_answer(value)
    return str(value) if isinstance(value, str | int | float) else text


def _named_like_an_answer(fields: dict[Any, Any]) -> Any:
    return next((value for key in _KEYS for name, value in fields.items() if key in str(name)), None)


def _boxed(task: Task) -> str | None:
    return f"\\boxed{{{_inner(task)}}}" if "\\boxed" in (reference_of(task) or "") else _inner(task)


def _worked_out(task: Task) -> str | None:
    """Solve a Countdown puzzle, whose row holds no answer: join the listed numbers to make the next one."""
    found = _COUNTDOWN.search(prompt_text(task.prompt[-1:]))
    numbers = [(Fraction(each), each) for each in re.findall(r"\d+", found[1])] if found else []
    return next((text[1:-1] for value, text in _joined(numbers) if found and value == int(found[2])), None)


def _joined(terms: list[tuple[Fraction, str]]) -> Iterator[tuple[Fraction, str]]:
    """List the values of all ways to join terms with the four operators, division first."""
    yield from terms if len(terms) == 1 else ()
    for one, other in permutations(range(len(terms)), 2):
        (a, left), (b, right) = terms[one], terms[other]
        rest = [term for at, term in enumerate(terms) if at not in (one, other)]
        for sign, value in (({"/": a / b} if b else {}) | {"-": a - b, "*": a * b, "+": a + b}).items():
            yield from _joined([*rest, (value, f"({left} {sign} {right})")])


READINGS: tuple[Reading, ...] = (_inner, _boxed, _whole, _worked_out)


def is_a_reply(tasks: list[Task], prompt: str) -> bool:
    """Tell whether the rows' answers are what a model should say, and not a key, a test or an output."""
    answers = [str(task.answer) for task in tasks if task.answer not in (None, "")]
    if not answers or any(
        each.lstrip()[:1] == "{" or is_structured(each) or "assert" in each for each in answers
    ):
        return False
    if all(map(is_code, answers)):
        return True
    infos = (task.info if isinstance(task.info, dict) else {} for task in tasks)
    rows = [info.get("verifiers_columns", {}) for info in infos]
    pairs = list(zip(answers, (row.get("example_id", row.get("id")) for row in rows), strict=False))
    offsets = {int(answer) - n if answer.isdecimal() and isinstance(n, int) else None for answer, n in pairs}
    if len(offsets) == 1 < len(pairs) and None not in offsets:  # they count the rows: an index, or a seed
        return False
    return not _NOT_A_PLAIN_ANSWER.search(prompt) and max(map(len, answers)) < 200
