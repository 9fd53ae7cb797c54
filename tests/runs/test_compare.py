from random import Random

import pytest
from support import cli, play, strict_json

import envyard as ey
from envyard.runs.compare import paired_test


def run(folder, rewards):
    """A task for each key, whose reward is the value, or an error for None."""
    rubric = ey.Rubric([lambda answer: {"score": rewards[answer], "twice": 2 * (rewards[answer] or 0)}])
    env = ey.SingleTurnEnv([{"question": "q", "answer": task} for task in rewards], rubric)
    play(env, "oracle", save=True, output_dir=folder)


def test_tasks_pair_by_id_and_what_is_left_out_is_said():
    run("a", {**dict.fromkeys(range(20), 0), 20: 1, 21: 1, 22: None})
    run("b", {task: float(task < 10) for task in (22, *reversed(range(21)))})
    result = strict_json(cli("compare", "a", "b", "--json").stdout)
    assert (result["tasks"], len(result["won"]), len(result["lost"]), result["diff"]) == (21, 10, 1, 9 / 21)
    assert result["p_value"] == pytest.approx(0.00372, abs=1e-4)  # t = 3.286 with 20 degrees of freedom
    assert result["ci95"] == pytest.approx([0.1565, 0.7006], abs=1e-3)
    assert (len(result["left_out"]), result["verdict"]) == (3, "B is better than A.")
    assert strict_json(cli("compare", "b", "a", "--metric", "twice", "--json").stdout)["diff"] == -18 / 21
    assert 'Did you mean "twice"' in cli("compare", "a", "b", "--metric", "twise").stderr


def test_when_it_cannot_tell_it_says_how_many_tasks_it_would_take():
    run("a", {task: float(task < 10) for task in range(30)})
    run("b", {task: float(2 <= task < 13) for task in range(30)})
    assert "Cannot tell which is better" in cli("compare", "a", "b").stdout
    assert strict_json(cli("compare", "a", "b", "--json").stdout)["tasks_needed"] == pytest.approx(
        1208, abs=3
    )
    assert strict_json(cli("compare", "a", "a", "--json").stdout)["p_value"] == 1


def test_runs_with_no_task_in_common_are_refused():
    run("a", {1: 1})
    run("b", {2: 1})
    done = cli("compare", "a", "b")
    assert (done.returncode, "no scored task in common" in done.stderr) == (2, True)


def test_a_few_tasks_that_all_go_one_way_prove_nothing():
    interval, p_value = paired_test([1.0] * 4 + [0.0] * 26)
    assert (p_value, interval[0]) == (0.125, 0)


def rejections(tasks, size, shape, gain):
    rng, count = Random(0), 0
    for _ in range(2000):
        rates = [rng.betavariate(*shape) for _ in range(tasks)]
        diffs = [
            sum((rng.random() < p + gain) - (rng.random() < p) for _ in range(size)) / size for p in rates
        ]
        count += paired_test(diffs)[1] < 0.05
    return count / 2000


@pytest.mark.parametrize(("tasks", "size"), [(10, 1), (30, 1), (30, 8), (200, 1)])
@pytest.mark.parametrize("shape", [(1, 1), (0.2, 1.8)])
def test_equal_models_are_called_different_at_most_5_times_in_100(tasks, size, shape):
    assert rejections(tasks, size, shape, gain=0) <= 0.063  # 5%, and the simulation's own error


def test_a_real_gain_is_usually_found():
    assert rejections(30, 8, (1, 1), gain=0.15) > 0.8
