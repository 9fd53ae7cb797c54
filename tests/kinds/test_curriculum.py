import json
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import doubling, play

import envyard as ey


def report(curriculum, times, outcomes):
    for _ in range(times):
        curriculum.report(curriculum.draw(), outcomes)
    return curriculum.levels["a"]


def one(**rule):
    return ey.Curriculum({"a": 1}, **{"difficulty_sliding_window_size": 1, **rule})


def test_the_top_rises_at_the_threshold_and_the_count_resets_either_way():
    curriculum = one(min_prompts_before_difficulty_check=4, min_metric_to_increase_difficulty=0.75)
    assert (report(curriculum, 3, [1, 1]), report(curriculum, 1, [0, 0])) == (0, 1)
    assert report(curriculum, 4, [0, 0]) == 1
    assert (report(curriculum, 3, [1, 1]), report(curriculum, 1, [1, 1])) == (1, 2)


def test_errors_count_neither_way():
    curriculum = one(min_prompts_before_difficulty_check=2)
    assert report(curriculum, 50, [None, float("nan"), None]) == 0
    assert (report(curriculum, 5, [1, None, None]), report(curriculum, 1, [1, None, None])) == (0, 1)


def test_draws_that_were_out_when_the_top_rose_do_not_count_and_none_counts_twice():
    curriculum = one(min_prompts_before_difficulty_check=2)
    draws = [curriculum.draw() for _ in range(100)]
    for draw in [draws[0]] * 5:
        curriculum.report(draw, [1])
    assert curriculum.levels == {"a": 0}
    for draw in reversed(draws):
        curriculum.report(draw, [1])
    assert (curriculum.levels, curriculum.unfinished) == ({"a": 1}, [])


def test_draws_follow_the_weights_and_fill_each_environments_own_window():
    curriculum = ey.Curriculum(
        {"a": 3, "b": 1, "off": 0}, overrides={"a": {"initial_difficulty": 6}}, initial_difficulty=1
    )
    draws = [curriculum.draw() for _ in range(4000)]
    shares = Counter((draw.env, draw.difficulty) for draw in draws)
    assert shares == pytest.approx(
        {**{("a", d): 750 for d in (3, 4, 5, 6)}, ("b", 0): 500, ("b", 1): 500}, rel=0.12
    )
    assert len({(draw.env, draw.index) for draw in draws}) == 4000
    assert ey.Curriculum({"a": 1}, seed=1).draw().index != ey.Curriculum({"a": 1}, seed=2).draw().index


def test_the_top_stops_at_the_maximum():
    assert report(one(max_difficulty=2), 100, [1]) == 2


@given(
    st.lists(
        st.sampled_from(["draw", "draw", "restart"])
        | st.tuples(st.integers(0, 9), st.sampled_from([1, 1, 0, None])),
        max_size=60,
    )
)
def test_a_restored_curriculum_draws_what_an_uninterrupted_one_does(events):
    weights = {"a": 2, "b": 0.7}
    steady, restarted = (
        ey.Curriculum(weights, seed=5, min_prompts_before_difficulty_check=1) for _ in range(2)
    )
    with tempfile.TemporaryDirectory() as scratch:
        for event in [*events, "restart", *["draw"] * 10]:
            if event == "draw":
                assert restarted.draw() == steady.draw()
            elif event == "restart":
                restarted.save_state(Path(scratch, "state"))
                restarted = ey.Curriculum(weights)
                restarted.load_state(Path(scratch, "state"))
            elif steady.unfinished:
                for each in (steady, restarted):
                    each.report(each.unfinished[event[0] % len(each.unfinished)], [event[1], 1])
    assert (restarted.levels, restarted.unfinished) == (steady.levels, steady.unfinished)


def test_a_state_of_format_1_opens_and_others_are_refused():
    curriculum = ey.Curriculum({"a": 1})
    curriculum.load_state(sample := Path(__file__).with_name("curriculum_1.json"))
    assert (curriculum.levels, [draw.number for draw in curriculum.unfinished]) == ({"a": 1}, [11])
    assert (curriculum.draw().index, report(curriculum, 4, [1]), report(curriculum, 1, [1])) == (12, 1, 2)
    with pytest.raises(ey.UsageError, match="other environments"):
        ey.Curriculum({"b": 1}).load_state(sample)
    for text, told in ((json.dumps({"format_version": 9}), "version 9"), ("{", "cannot be read")):
        Path("bad").write_text(text)
        with pytest.raises(ey.UsageError, match=told):
            curriculum.load_state("bad")


def test_bad_settings_are_named():
    with pytest.raises(ey.UsageError, match='Did you mean "initial_difficulty"'):
        one(initial_dificulty=1)
    with pytest.raises(ey.UsageError, match="difficulty_sliding_window_size"):
        one(difficulty_sliding_window_size=0)
    with pytest.raises(ey.UsageError, match="weight of a"):
        ey.Curriculum({"a": -1})


def test_a_mix_interleaves_by_weight_until_a_part_runs_out():
    run = play(ey.Mix({"a": doubling(4), "b": doubling(5)}, {"a": 3}), "oracle")
    assert "".join(r.tags["env"] + r.prompt[0]["content"] for r in run.rollouts) == "a0a1b0a2a3b1b2b3b4"
    assert (len({r.task_id for r in run.rollouts}), run.summary.by_tag["env"]["b"].scored) == (9, 5)
    with pytest.raises(ey.UsageError, match="agree on forfeit_reward"):
        ey.Mix({"a": doubling(), "b": doubling(forfeit_reward=0)})
