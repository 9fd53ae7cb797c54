"""Three environments whose right rewards are known. Each question starts with its task's number."""

import time
from typing import Any

import envyard as ey


def by_value(reply: str, answer: str) -> bool:
    return ey.grade_math(reply, answer).correct


def add(amount: int, note: str, state: dict[str, Any]) -> int:
    """Add to the total."""
    time.sleep(0.2 if amount % 199 == 0 else 0)
    state["total"] = state.get("total", 0) + amount
    return int(state["total"])


def each_call_counted_once(state: dict[str, Any], answer: str) -> bool:
    return str(state.get("total")) == answer


def company(replies: list[str]) -> list[float]:
    return [len(replies) / 4] * len(replies)


def load_environment(kind: str, tasks: int) -> ey.Environment:
    def rows(answer: Any) -> list[dict[str, str]]:
        return [{"question": f"{task} {kind}", "answer": answer(task)} for task in range(tasks)]

    if kind == "math":  # every tenth needs the symbolic helper
        sums = rows(lambda task: f"(x+{task})^2" if task % 10 == 1 else str(task))
        return ey.SingleTurnEnv(sums, ey.Rubric([by_value]), forfeit_reward=-1)
    totals = rows(lambda task: str(2 * task))
    rubric = ey.Rubric([each_call_counted_once, company] if kind == "groups" else [each_call_counted_once])
    return ey.ToolEnv(totals, rubric, [add], forfeit_reward=-1)
