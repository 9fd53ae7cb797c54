"""Your own questions and answers, from a file or a hub dataset."""

import re
import unicodedata
from typing import Any

import envyard as ey

SYSTEM_PROMPT = 'Answer the question. End your reply with a line of the form "Answer: ...".'


def normalise(text: str) -> str:
    """Forgives case, spacing, quotes and a full stop; not signs, inner punctuation or leading zeros."""
    text = re.sub(r"<\|\w+\|>|\\(?:text|mathrm|textbf)\{([^{}]*)\}", r"\1", text)
    text = " ".join(unicodedata.normalize("NFC", text).casefold().replace("’", "'").replace("−", "-").split())
    bare = text.rstrip(" .\"'“”`*").lstrip(" \"'“”‘`*").removeprefix("the ")
    bare = re.sub(r"(?<=[^\W\d]{2})!$", "", bare)  # after a number it is a factorial
    if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", bare):
        bare = bare.replace(",", "")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", bare) or text


def accepted(answer: str | list[str]) -> list[str]:
    return answer if isinstance(answer, list) else [answer]


def tagged(text: str) -> str:
    return f"<answer>{text}</answer>"


def same_text(reply: str, answer: str | list[str]) -> dict[str, Any]:
    # A bare reply and the right answer are read as if tagged, so that all are unwrapped alike.
    pred = ey.final_answer(reply) or ey.final_answer(tagged(reply)) or reply
    unwrapped = [ey.final_answer(tagged(each)) or each for each in accepted(answer)]
    right = set(map(normalise, accepted(answer) + unwrapped))
    return {"score": normalise(pred) in right or normalise(reply) in right, "pred": pred[:1000]}


def same_math(reply: str, answer: str | list[str]) -> dict[str, Any]:
    marked = reply if ey.final_answer(reply) else tagged(reply)
    grades = [ey.grade_math(marked, each) for each in accepted(answer)]
    return {"score": any(grade.correct for grade in grades), "pred": grades[0].pred}


GRADERS = {"match": same_text, "math": same_math}


def oracle(answer: str | list[str]) -> str:
    return accepted(answer)[0]


@ey.entry_point
def load_environment(
    path: str,
    question_column: str | None = None,
    answer_column: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    grader: str | None = None,
    judge_model: str | None = None,
    judge_base_url: str | None = None,
    judge_api_key_var: str | None = None,
    system_prompt: str | None = SYSTEM_PROMPT,
) -> ey.Environment:
    grader = grader or ("judge" if judge_model else "match")
    if grader not in (*GRADERS, "judge"):
        raise ey.UsageError(f'grader must be "match", "math" or "judge", but is "{grader}".')
    if (grader == "judge") != bool(judge_model):
        raise ey.UsageError('grader "judge" and judge_model go together. Give both, or neither.')
    grade = ey.Judge(judge_model, judge_base_url, judge_api_key_var) if judge_model else GRADERS[grader]
    rows = ey.read_tasks(
        path,
        question_column=question_column,
        answer_column=answer_column,
        subset=subset,
        split=split,
        encoding=encoding,
    )
    return ey.SingleTurnEnv(
        dataset=list(rows),
        rubric=ey.Rubric({"correct": grade}),
        system_prompt=system_prompt,
        oracle=oracle,
        forfeit_reward=0.0,
        forfeit_metrics={"correct": 0.0},
    )
