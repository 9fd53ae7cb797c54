"""Programming problems with tests, from a file or a hub dataset."""

import warnings
from typing import Any

import envyard as ey
from code_tasks.layouts import Problem, problem_of

SYSTEM_PROMPT = "Solve the problem in Python. Give the whole solution in one code block."


class WithRetries(ey.MultiTurnEnv):
    """Tells the model when its code fails the visible tests. The last reply is graded on all of them."""

    problems: dict[str, Problem]
    limits: dict[str, Any]

    def env_response(self, messages: list[ey.Message], state: dict[str, Any]) -> str | None:
        problem = self.problems[state["info"]["digest"]]
        grade = ey.grade_code(messages[-1]["content"], **problem.grading | problem.visible | self.limits)
        state["done"] = grade.correct
        return None if grade.correct else f"{grade.feedback}\n\nGive the whole solution again, corrected."


def read_problems(path: str, **where: str | None) -> list[Problem]:
    problems, untested = [], []
    for number, row in enumerate(ey.read_rows(path, **where), 1):
        try:
            problem = problem_of({"_".join(name.lower().split()): value for name, value in row.items()})
        except (ValueError, TypeError, KeyError, SyntaxError, AttributeError) as error:
            raise ey.UsageError(f"{path}, row {number}: {error}") from None
        problems += [problem] if problem else []
        untested += [] if problem else [number]
    if not problems:
        raise ey.UsageError(f"No row of {path} has any tests.")
    if untested:
        warnings.warn(
            f"{path}: {len(untested)} rows have no tests, and are left out: {untested!s:.200}", stacklevel=1
        )
    return problems


@ey.entry_point
def load_environment(
    path: str,
    subset: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    reward: str = "all",
    attempts: int = 1,
    seconds: float | None = None,
    memory_mb: int = 2048,
    system_prompt: str | None = SYSTEM_PROMPT,
    prefill: str | None = None,
) -> ey.Environment:
    if reward not in ("all", "share"):
        raise ey.UsageError.unknown("reward", reward, ("all", "share"))
    listed = read_problems(path, subset=subset, split=split, encoding=encoding)
    problems = {problem.digest: problem for problem in listed}
    limits: dict[str, Any] = {"memory_mb": memory_mb} | ({} if seconds is None else {"seconds": seconds})
    ey.Sandbox.check()

    def tests(reply: str, info: dict[str, Any]) -> dict[str, Any]:
        grade = ey.grade_code(reply, **problems[info["digest"]].grading | limits)
        share = grade.passed / grade.total
        score = share if reward == "share" else grade.correct
        return {"score": score, "correct": grade.correct, "share": share, "feedback": grade.feedback}

    def oracle(info: dict[str, Any]) -> str | None:
        reference = problems[info["digest"]].reference
        return reference and f"````python\n{reference}\n````"

    # The tests stay here: they can be large, and a task's info is saved with each rollout.
    rows = [
        {"question": each.question, "info": {"name": each.name, "digest": each.digest}} for each in listed
    ]
    options: dict[str, Any] = {
        "system_prompt": system_prompt,
        "prefill": prefill,
        "oracle": oracle,
        "pass_metric": "correct",
        "forfeit_reward": 0.0,
        "forfeit_metrics": {"correct": 0.0, "share": 0.0},
    }
    if attempts == 1:
        return ey.SingleTurnEnv(rows, ey.Rubric([tests]), **options)
    env = WithRetries(rows, ey.Rubric([tests]), attempts, **options)
    env.problems, env.limits = problems, limits
    return env
