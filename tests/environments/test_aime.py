import json
from pathlib import Path

import pytest
from support import DATA, cli, needs_data, play

import envyard as ey


def aime(*rows, **args):
    rows = rows or [("p", "033")]
    Path("p.json").write_text(
        json.dumps([{"problem": problem, "answer": answer} for problem, answer in rows])
    )
    return ey.load("aime", path="p.json", **args)


@pytest.mark.parametrize(
    ("args", "reply", "reward", "acc"),
    [
        ({}, r"\boxed{33}", 1, 1),
        ({}, "Answer: 34", -1, 0),
        ({"binary_reward": True}, "Answer: 34", 0, 0),
        ({"strict_box": True}, "Answer: 33", -1, 0),
        ({"overlong_limit": 5, "overlong_buffer": 4}, "Answer: 33", 0.5, 1),  # the endpoint counts 3 tokens
        ({"overlong_limit": 2, "overlong_buffer": 1}, "Answer: 34", -2, 0),
        ({"overlong_limit": 9, "overlong_buffer": 4}, "Answer: 33", 1, 1),
        ({}, {"content": r"Maybe \boxed{33}, but", "finish_reason": "length"}, -1, 0),
        ({}, {"content": r"Hm.</think>\boxed{33}, since", "finish_reason": "length"}, 1, 1),
        ({}, {"content": r"\boxed{33}, since", "reasoning": "Hm.", "finish_reason": "length"}, 1, 1),
        ({}, {"content": None, "reasoning": r"\boxed{33}"}, -1, 0),
    ],
)
def test_rewards(endpoint, args, reply, reward, acc):
    summary = endpoint.play(aime(**args), lambda _: reply).summary
    assert (summary.avg_reward, summary.avg_metrics["acc"], summary.pass_at_k["1"]) == (reward, acc, acc)


@pytest.mark.parametrize(("answer_format", "mark"), [("boxed", r"\boxed{"), ("line", "Answer:")])
def test_the_prompt_and_the_oracle_agree_on_the_format_and_the_id_does_not_care(answer_format, mark):
    [rollout] = play(aime(answer_format=answer_format), "oracle").rollouts
    assert (mark in rollout.prompt[0]["content"], mark in rollout.completion[0]["content"]) == (True, True)
    assert (rollout.reward, rollout.notes, rollout.task_id) == (1, {"pred": "033"}, aime().task("eval", 0).id)


def test_the_summary_has_accuracy_with_its_interval_and_the_majority_vote():
    votes = [*("1", "01", "7", "8"), *("2", "7", "07", ""), *("3", "7", "", "")]  # a win, a loss and a tie
    replies = (f"Answer: {vote}" for vote in votes)
    env = aime(("a", 1), ("b", 2), ("c", 3))
    summary = play(env, lambda _: next(replies), rollouts_per_example=4, concurrency=1).summary
    assert (summary.figures, summary.pass_at_k["4"]) == ({"maj@4": 0.5}, 1)
    low, high = summary.metric_ci95["acc"]
    assert summary.ci95[0] < 0 < low < summary.avg_metrics["acc"] == 1 / 3 < high < 1


def test_repeats_are_merged_and_conflicts_dropped_with_counts():
    env = aime(("a", "7"), ("b", "1"), ("a", "007"), ("b", "2"), ("b", "1"), ("c", "3"))
    with pytest.warns(UserWarning, match="6 rows hold 3 distinct problems; 3 repeats were merged, and 1 "):
        assert [env.task("eval", i).answer for i in range(env.size("eval"))] == ["7", "3"]


@pytest.mark.slow
def test_with_no_network_the_error_says_how_to_use_a_path():
    done = cli("eval", "aime", "-m", "oracle", env={"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"})
    assert (done.returncode, """-a '{"path":""" in done.stderr, "aime_2024" in done.stderr) == (2, True, True)


@needs_data
@pytest.mark.parametrize(
    "file", ["aime24.jsonl", "aime25.jsonl", "aime26.jsonl", "aime24_dapo_layout.parquet"]
)
def test_the_contests_load_in_either_layout(file):
    run = play("aime", "oracle", env_args={"path": str(DATA / file)})
    assert (run.summary.scored, run.summary.avg_reward) == (30, 1)
    assert not any("Answer:" in rollout.prompt[0]["content"] for rollout in run.rollouts)
