from pathlib import Path

import pytest
from support import play

pytestmark = pytest.mark.slow

RUN_PYTHON = [
    "countdown",
    "intermediate_integration",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
]
RUN_PYTHON += ["binary_matrix", "n_queens", "spiral_matrix", "string_insertion"]


def run(model, generators, **args):
    return play(
        "reasoning-gym-tasks",
        model,
        env_args={"generators": generators, **args},
        num_examples=len(generators),
    )


def test_the_guarded_scorers_take_right_answers_and_run_no_code():
    assert [r.reward for r in run("oracle", RUN_PYTHON).rollouts] == [1] * 9
    summary = run(
        lambda _: "<answer>open('owned', 'w')</answer>", [*RUN_PYTHON, "prime_factorization"]
    ).summary
    assert (summary.scored, summary.avg_reward, Path("owned").exists()) == (10, 0, False)


def test_containing_the_answer_pays_only_by_option():
    answer = run("oracle", ["leg_counting"]).rollouts[0].answer
    hedge = f"<answer>{answer} or 1</answer>"
    assert run(lambda _: hedge, ["leg_counting"]).summary.avg_reward == 0
    assert 0 < run(lambda _: hedge, ["leg_counting"], partial_credit=True).summary.avg_reward < 1


def test_a_rejected_number_and_the_first_digit_of_a_probability_are_not_paid():
    [answer] = [rollout.answer for rollout in run("oracle", ["gsm_symbolic"]).rollouts]
    assert run(lambda _: f"<answer>not {answer}; 6</answer>", ["gsm_symbolic"]).summary.avg_reward == 0
    assert run("oracle", ["coin_flip"]).summary.avg_reward == 1
    assert run(lambda _: "<answer>0</answer>", ["coin_flip"]).summary.avg_reward == 0


def test_levels_make_harder_problems_and_the_curriculum_stops_at_the_last():
    options = {
        "env_args": {"generators": "chain_sum"},
        "adaptive": True,
        "num_examples": 600,
        "concurrency": 2,
    }
    result = play("reasoning-gym-tasks", "oracle", **options)
    lengths = [len(rollout.prompt[0]["content"]) for rollout in result.rollouts]
    assert result.summary.levels["chain_sum"] == max(rollout.info["level"] for rollout in result.rollouts) > 2
    assert max(lengths[:8]) < max(lengths[-50:])
