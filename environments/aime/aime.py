"""AIME problems for evaluation, and DAPO-Math-17k for training."""

import re
import warnings
from collections import Counter
from functools import partial
from statistics import fmean
from typing import Any

import envyard as ey

CONTESTS = {2024: "HuggingFaceH4/aime_2024", 2025: "MathArena/aime_2025", 2026: "MathArena/aime_2026"}
TRAINING_SET = "BytedTsinghua-SIA/DAPO-Math-17k"

INSTRUCTIONS = {
    "boxed": "Please reason step by step, and put your final answer within \\boxed{}.",
    "line": 'Reason step by step, and end with a line of the form "Answer: ...".',
}
# DAPO's files wrap each problem in instructions of their own, which would contradict ours.
DAPO_OPENS = re.compile(r"\ASolve the following math problem.*\n\n")
DAPO_CLOSES = "\n\nRemember to put your answer on its own line"


def problem_of(row: dict[str, Any]) -> str:
    text: str = row.get("question") or row["prompt"][-1]["content"]
    return DAPO_OPENS.sub("", text).partition(DAPO_CLOSES)[0].strip()


def read_problems(source: str, instruction: str) -> list[dict[str, str]]:
    """Each problem once. Memory grows with the distinct problems, not with the rows."""
    answers: dict[str, str] = {}
    conflicting, rows = set(), 0
    for row in ey.read_tasks(source, keep_boxed=True):
        rows += 1
        problem, answer = problem_of(row), row["answer"]
        first = answers.setdefault(problem, answer)
        if answer != first and not ey.grade_math(f"\\boxed{{{answer}}}", first).correct:
            conflicting.add(problem)
    if rows > len(answers):
        warnings.warn(
            f"{source}: {rows:,} rows hold {len(answers):,} distinct problems; {rows - len(answers):,} "
            f"repeats were merged, and {len(conflicting):,} problems with conflicting answers dropped.",
            stacklevel=1,
        )
    return [
        {"question": problem, "prompt": f"{problem}\n\n{instruction}", "answer": answer}
        for problem, answer in answers.items()
        if problem not in conflicting
    ]


def majority_is_right(group: list[ey.Rollout]) -> float:
    """The chance that the commonest answer is right, if ties are broken at random. No answer is no vote."""
    votes: Counter[str | None] = Counter()
    for rollout in group:
        if pred := rollout.notes.get("pred"):
            votes[None if rollout.metrics["acc"] else re.sub(r"^0+(?=\d)|\.0+$|\s", "", pred)] += 1
    leaders = [vote for vote, count in votes.items() if count == max(votes.values())]
    return leaders.count(None) / len(leaders) if leaders else 0.0


class Aime(ey.SingleTurnEnv):
    def summarize(self, groups: list[list[ey.Rollout]]) -> dict[str, float | None]:
        k = max(map(len, groups))
        return {f"maj@{k}": fmean(majority_is_right(group) for group in groups if len(group) == k)}


@ey.entry_point
def load_environment(
    year: int = 2024,
    path: str | None = None,
    train_path: str | None = None,
    answer_format: str = "boxed",
    strict_box: bool = False,
    binary_reward: bool = False,
    overlong_limit: int | None = None,
    overlong_buffer: int = 4096,
    overlong_penalty: float = 1.0,
) -> ey.Environment:
    if year not in CONTESTS:
        raise ey.UsageError(
            f"year must be 2024, 2025 or 2026, but is {year}. For other problems, give a path."
        )
    if answer_format not in INSTRUCTIONS or (strict_box and answer_format != "boxed"):
        raise ey.UsageError(
            f'answer_format must be "boxed" or, without strict_box, "line"; not "{answer_format}".'
        )
    if overlong_limit is not None and not 0 < overlong_buffer <= overlong_limit:
        raise ey.UsageError(f"overlong_buffer must be from 1 to overlong_limit, but is {overlong_buffer}.")
    wrong = 0.0 if binary_reward else -1.0

    def correct(completion: list[ey.Message], reply: str, answer: str, is_truncated: bool) -> dict[str, Any]:
        # Some templates open <think> in the prompt, so a trace that is cut off has no tag at all.
        last = completion[-1]
        follows_reasoning = not last["content"].lstrip().startswith(reply)
        has_finished_thinking = follows_reasoning or "reasoning_content" in last
        still_thinking = is_truncated and not has_finished_thinking
        grade = ey.grade_math("" if still_thinking else reply, answer, strict_box=strict_box)
        return {"score": 1.0 if grade.correct else wrong, "acc": grade.correct, "pred": grade.pred}

    def overlong(usage: dict[str, int], limit: int) -> float:
        """0 until the buffer begins, then down in a line to -1 at the limit."""
        return max(-1.0, min(0.0, (limit - overlong_buffer - usage["output_tokens"]) / overlong_buffer))

    def oracle(answer: str) -> str:
        return f"\\boxed{{{answer}}}" if answer_format == "boxed" else f"Answer: {answer}"

    rubric = ey.Rubric([correct])
    if overlong_limit:
        rubric.add_reward_func(partial(overlong, limit=overlong_limit), overlong_penalty)
    read = partial(read_problems, instruction=INSTRUCTIONS[answer_format])
    return Aime(
        dataset=partial(read, train_path or path or TRAINING_SET),
        eval_dataset=partial(read, path or CONTESTS[year]),
        rubric=rubric,
        oracle=oracle,
        pass_metric="acc",
        forfeit_reward=wrong - (overlong_penalty if overlong_limit else 0.0),
        forfeit_metrics={"correct": wrong, "acc": 0.0},
    )
