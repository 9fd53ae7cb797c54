import asyncio
import json
from pathlib import Path

import pytest
from support import play, refusal

import envyard as ey


def judged(endpoint, script, reply="It is Paris {answer}", **options):
    endpoint.script = script
    Path("t.jsonl").write_text(json.dumps({"question": "Capital?", "answer": "Paris"}))
    args = {"path": "t.jsonl", "judge_model": "j", "judge_base_url": endpoint.url}
    return play("qa", lambda _: reply, env_args=args, **options).rollouts[0]


@pytest.mark.parametrize(
    ("said", "reward"),
    [
        ("yes", 1),
        ("No.", 0),
        ("Yes, they agree.", 1),
        ("INCORRECT", 0),
        ("Yes, it names a city, but the wrong one.\n**Verdict:** no", 0),
        ("<think>Verdict: no</think>No doubt about it. Verdict: yes", 1),
        ("I cannot say.", None),
        ("", None),
    ],
)
def test_the_verdict_is_read_and_none_is_an_error(endpoint, said, reward):
    assert judged(endpoint, lambda _: said, workers=0).reward == reward


def test_the_judge_sees_question_answer_and_reply_but_no_reasoning(endpoint):
    assert judged(endpoint, lambda _: "yes", reply="<think>private</think>It is {answer}").reward == 1
    shown = endpoint.bodies[0]["messages"][0]["content"]
    assert [text in shown for text in ("Capital?", "Paris", "It is {answer}", "private")] == [True] * 3 + [
        False
    ]


def test_a_slow_judge_is_an_error_and_not_a_forfeit(endpoint):
    rollout = judged(endpoint, lambda _: asyncio.sleep(100), step_timeout=2)
    assert (rollout.reward, rollout.error.error) == (None, "InfraError")


def test_a_judge_with_a_wrong_key_stops_the_run(endpoint):
    with pytest.raises(ey.UsageError, match="wants a key"):
        judged(endpoint, lambda _: refusal(401, "who?"))
