import json
from pathlib import Path

import pytest
from support import play

import envyard as ey


def reward(answer, reply, **args):
    Path("t.json").write_text(json.dumps({"question": "q", "answers": answer}))
    return play(ey.load("qa", path="t.json", **args), lambda _: reply).summary.avg_reward


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("Paris", " paris. "),
        ("Paris", "Well.\n**Answer:** *Paris*\nHope that helps!"),
        ("Paris", "<think>Rome?</think><answer>PARIS</answer>"),
        ("Paris", r"So \boxed{\text{Paris}}."),
        ("Paris", "Paris</s>"),
        ("St. Louis", "Answer: St. Louis."),
        ("The Nile", 'Answer: "Nile"'),
        ("1000", "Answer: 1,000.0"),
        ("$5", "Answer: $5"),
        ("x < 3", "Answer: x < 3<|im_end|>"),
        ("<div>", "Answer: <div>"),
        ("?", "?"),
        (["USA", "United States"], "united  states"),
    ],
)
def test_right(answer, reply):
    assert reward(answer, reply) == 1


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("Paris", "Not Paris"),
        ("Paris", "Answer: Rome\nAnswer: Paris"),
        ("Paris", "<think>Answer: Paris"),
        ("Paris", "<think>Answer: Paris</think>"),
        ("007", "7"),
        ("5", "-5"),
        ("15", "1.5"),
        ("5", ".5"),
        ("120", "120!"),
        ("C++", "C"),
        ("A", ""),
        ("?", "!"),
    ],
)
def test_wrong(answer, reply):
    assert reward(answer, reply) == 0


@pytest.mark.parametrize(("reply", "expected"), [("7", 1), (r"So \boxed{\frac{14}{2}}.", 1), ("6 or 7", 0)])
def test_the_math_grader(reply, expected):
    assert reward("007", reply, grader="math") == expected
