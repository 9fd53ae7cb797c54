"""A Verifiers v0 module, with a reward that varies enough for a weak model to get a gradient."""

from difflib import SequenceMatcher
from typing import Any

import verifiers as vf
from datasets import Dataset


def likeness(completion: list[Any], answer: str) -> float:
    return SequenceMatcher(None, completion[-1]["content"] or "", answer).ratio()


def load_environment() -> Any:
    rows = [
        {"question": f"Repeat this number and nothing else: {n}", "answer": str(n)} for n in range(100, 200)
    ]
    train, held_out = Dataset.from_list(rows[:80]), Dataset.from_list(rows[80:])
    return vf.SingleTurnEnv(dataset=train, eval_dataset=held_out, rubric=vf.Rubric(funcs=[likeness]))
