from itertools import combinations
from random import Random
from statistics import fmean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import play

import envyard as ey
from envyard.runs.stats import ClusteredMean, pass_at_k, t_critical


def mean_of(groups):
    mean = ClusteredMean()
    for group in groups:
        mean.add(group)
    return mean


@pytest.mark.parametrize(("df", "table"), [(1, 12.706), (2, 4.303), (5, 2.571), (29, 2.045), (10**6, 1.961)])
def test_t_agrees_with_the_tables(df, table):
    assert t_critical(df) == pytest.approx(table, abs=1e-3)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_mean_over_all_subsets(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    assert pass_at_k(len(passes), sum(passes), k) == pytest.approx(fmean(map(any, combinations(passes, k))))


@given(st.lists(st.floats(2, 9), min_size=2, max_size=30), st.integers(1, 8), st.sampled_from([0, 1e9]))
def test_repeating_a_rollout_adds_no_evidence(values, repeats, offset):
    half = t_critical(len(values) - 1) * stdev(values) / len(values) ** 0.5
    interval = mean_of([value + offset] * repeats for value in values).ci95()
    assert [end - offset for end in interval] == pytest.approx(
        [fmean(values) - half, fmean(values) + half], abs=1e-4
    )


def test_one_task_has_no_interval_and_all_failures_have_a_wide_one():
    assert mean_of([[0, 1, 1]]).ci95() is None
    assert mean_of([[0]] * 30).ci95() == pytest.approx((0, 0.122), abs=1e-3)
    assert mean_of([[-1] * 8] * 30).ci95() == pytest.approx((-1, -0.755), abs=1e-3)


@pytest.mark.parametrize(("tasks", "size"), [(10, 4), (30, 1), (30, 8)])
@pytest.mark.parametrize(
    ("a", "b", "binary"), [(1, 1, True), (0.2, 1.8, True), (0.3, 0.3, True), (2, 3, False)]
)
def test_the_interval_covers_the_truth_about_95_times_in_100(tasks, size, a, b, binary):
    rng, covered = Random(0), 0
    for _ in range(1000):
        rates = [rng.betavariate(a, b) for _ in range(tasks)]
        draw = (lambda p: float(rng.random() < p)) if binary else (lambda p: rng.gauss(p, 0.1))
        low, high = mean_of([draw(p) for _ in range(size)] for p in rates).ci95()
        covered += low <= a / (a + b) <= high
    assert 925 <= covered <= 990


def test_a_summary_leaves_errors_out_and_can_rest_on_a_metric():
    def grade(reply):
        return {"score": 5 / (reply != "boom"), "acc": reply == "yes"}

    replies = iter(["yes", "no", "boom", "no", "no", "boom"])
    env = ey.SingleTurnEnv([{"question": tag, "task": tag} for tag in "ab"], ey.Rubric([grade]))
    summary = play(env, lambda _: next(replies), rollouts_per_example=3, concurrency=1, metric="acc").summary
    assert (summary.scored, summary.errors, summary.avg_reward, summary.avg_metrics["acc"]) == (4, 2, 5, 0.25)
    assert summary.pass_at_k == {"1": 0.25, "2": 0.5, "3": None}
    assert {tag: part.mean for tag, part in summary.by_tag["task"].items()} == {"a": 0.5, "b": 0}
    assert summary.ci95[1] <= 1
