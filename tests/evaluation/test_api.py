import asyncio

import pytest
from support import DOUBLING, doubling, play, write_module

import envyard as ey


def test_it_works_inside_a_running_loop_as_in_a_notebook():
    async def cell():
        module = write_module(DOUBLING)
        return (
            ey.evaluate(module, "oracle"),
            await ey.aevaluate(module, "oracle"),
            ey.evaluate(doubling(), "oracle"),
        )

    assert [len(run.rollouts) for run in asyncio.run(cell())] == [4, 4, 4]


def test_a_run_of_python_objects_resumes_when_they_are_given_again():
    def model(messages):
        return "2"

    path = ey.evaluate(doubling(), model, num_examples=1).path
    with pytest.raises(ey.UsageError, match="made from Python objects"):
        ey.evaluate(resume=path, num_examples=2)
    assert [r.reward for r in ey.evaluate(doubling(), model, resume=path, num_examples=2).rollouts] == [0, 1]


def test_a_task_that_cannot_be_made_is_an_error_for_its_rollouts_alone():
    def generate(rng, difficulty):
        return {"question": str(1 / (rng.random() < 0.5)), "answer": "a"}

    summary = play(ey.SingleTurnEnv(generate=generate, rubric=ey.Rubric([lambda: 1])), "oracle").summary
    assert summary.scored + summary.error_counts["ZeroDivisionError"] == 100
    assert 30 < summary.scored < 70


def test_an_environment_adds_figures_of_its_own():
    class Best(ey.SingleTurnEnv):
        def summarize(self, groups):
            return {"best": max(len(group) * group[0].answer for group in groups)}

    env = Best([{"question": "q", "answer": i} for i in range(3)], ey.Rubric([lambda: 1]))
    assert play(env, "oracle", rollouts_per_example=2).summary.figures == {"best": 4}


def test_an_unknown_option_gets_a_suggestion():
    with pytest.raises(ey.UsageError, match='Did you mean "num_examples"'):
        ey.evaluate(doubling(), "oracle", num_example=1)
