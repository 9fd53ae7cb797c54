"""Checks of a module's tasks: their answers, repeats and splits."""

import re
from collections import Counter
from collections.abc import Iterator
from math import comb
from typing import Any

from envyard.audit.evidence import replies_key
from envyard.audit.formats import Solution
from envyard.audit.probes import Finding, Severity
from envyard.audit.sampling import TaskSample
from envyard.core.types import Task
from envyard.util.messages import text_of
from envyard.util.plain import digest

_ROW_NUMBERS = ("example_id", "id", "idx")  # which Verifiers adds


def _problem(task: Task, single_turn: bool) -> str:
    """Hash what sets a task apart: its prompt, and with many turns its answer and info too."""
    return digest(task.prompt) if single_turn else digest(task.prompt, task.answer, _unnumbered(task.info))


def _unnumbered(info: Any) -> Any:
    if not isinstance(info, dict):
        return info
    columns = {k: v for k, v in info.get("verifiers_columns", {}).items() if k not in _ROW_NUMBERS}
    return {key: value for key, value in info.items() if key != "idx"} | {"verifiers_columns": columns}


def _chance_of_a_lead(count: int, total: int) -> float:
    """Compute the chance that one side of a fair coin comes up at least `count` times."""
    return float(2 * sum(comb(total, k) for k in range(count, total + 1)) / 2**total)


def one_answer_fits_all(
    sample: TaskSample, solutions: list[Solution], single_turn: bool
) -> Iterator[Finding]:
    """Judged against chance: a fair yes or no gives one answer about half the time."""
    if single_turn and solutions and all(solution.task.answer is not None for solution in solutions):
        answers = [digest(task.answer) for task in sample.tasks.values()]
        proofs = {digest(solution.task.answer): solution for solution in solutions}
    else:  # in a workspace, the same commands work out each task's own answer
        solutions = [each for each in solutions if each.probe.rollout.irreversible is not True]
        answers = [replies_key(solution.probe.replies) for solution in solutions]
        proofs = dict(zip(answers, solutions, strict=True))
    for answer, count in Counter(answers).most_common(1):
        total = len(answers)
        whole = total == sample.size and total >= 4
        beyond_luck = total > 200 or _chance_of_a_lead(count, total) < 0.001
        if answer in proofs and count > 0.8 * total and (beyond_luck or (whole and count == total)):
            proof = proofs[answer]
            detail = f"One constant reply is right for {count} of {total} tasks."
            is_small = "difficulty" in proof.task.tags  # a higher level will have other answers
            severity: Severity = "error" if count >= 0.9 * total and not is_small else "warning"
            fix = "Start from a higher level." if is_small else "Balance the answers."
            yield Finding("constant", severity, detail, fix, proof.task, proof.probe.replies)


def answer_in_prompt(tasks: list[Task]) -> Iterator[Finding]:
    """Report answers that appear in their prompts, unless wrong answers do so as often."""

    def shows(task: Task, answer: object) -> bool:
        text = " ".join(map(text_of, task.prompt))
        return re.search(rf"(?<![\w.]){re.escape(str(answer))}(?!\w|\.\d)", text) is not None

    tasks = [task for task in tasks[:200] if task.answer not in (None, "")]
    leaks = [task for task in tasks if shows(task, task.answer)]
    pairs = [(a, b) for a, b in zip(tasks, tasks[1:] + tasks[:1], strict=True) if a.answer != b.answer]
    usual = sum(shows(task, other.answer) for task, other in pairs) / len(pairs) if pairs else 1
    if leaks and len(leaks) / len(tasks) > usual + 0.5:
        detail = f"The answer stands in the prompt in {len(leaks)} of {len(tasks)} tasks."
        fix = "Take it out, unless copying is the task."
        yield Finding("answer-in-prompt", "warning", detail, fix, leaks[0])


def duplicates(sample: TaskSample, single_turn: bool) -> Iterator[Finding]:
    tasks = list(sample.tasks.values())[: sample.size or 20]
    firsts = {_problem(task, single_turn): task for task in reversed(tasks)}
    repeats = [task for task in tasks if firsts[_problem(task, single_turn)] is not task]
    if len(repeats) > (0 if sample.size else len(tasks) / 2):  # a generator may repeat itself now and then
        detail = f"{len(repeats)} of {len(tasks)} tasks repeat an earlier one."
        fix = "Remove the repeats, which make intervals too narrow. For more rollouts of a task, use -r."
        yield Finding("duplicates", "warning", detail, fix, repeats[0])


def overlap(held_out: TaskSample, training: TaskSample, single_turn: bool) -> Iterator[Finding]:
    trained_on = {_problem(task, single_turn) for task in training.tasks.values()}
    shared = [task for task in held_out.tasks.values() if _problem(task, single_turn) in trained_on]
    if len(shared) > (0 if held_out.size else len(held_out.tasks) / 2):
        detail = f"{len(shared)} of {len(held_out.tasks)} evaluation tasks are also training tasks."
        yield Finding("overlap", "warning", detail, "Remove them from the training set.", shared[0])
