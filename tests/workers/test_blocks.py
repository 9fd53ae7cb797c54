"""Tasks that are fetched in blocks are the same tasks, and one that goes wrong costs only itself."""

from pathlib import Path

import pytest
from support import write_module

import envyard as ey
from envyard.workers.launcher import Link

MODULE = """
class Counting(ey.SingleTurnEnv):
    def task(self, split, index, difficulty=None):
        with open("made", "a") as file:
            file.write(f"{index}\\n")
        if index == 200:
            exec(self.fault)
        return super().task(split, index, difficulty)

def load_environment(fault="pass"):
    rubric = ey.Rubric([lambda reply, answer: reply == answer])
    env = Counting(generate=lambda rng, _: {"question": "?", "answer": str(rng.random())}, rubric=rubric)
    env.fault = fault
    return env
"""


@pytest.fixture
def ops(monkeypatch):
    sent, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda self, op, *rest: sent.append(op) or send(self, op, *rest))
    return sent


def play(**options):
    return ey.evaluate(write_module(MODULE), "oracle", num_examples=300, concurrency=8, save=False, **options)


def test_blocks_give_the_same_tasks_and_none_past_the_last(ops):
    in_blocks = play()
    assert "tasks" in ops and ops.count("task") + ops.count("tasks") < 300
    assert max(map(int, Path("made").read_text().split())) == 299
    digests = [[each.task_digest for each in run.rollouts] for run in (in_blocks, play(workers=0))]
    assert digests[0] == digests[1]


def test_nothing_is_fetched_ahead_of_a_curriculum(ops):
    assert play(adaptive=True).summary.scored == 300
    assert "task" in ops and "tasks" not in ops


@pytest.mark.parametrize(
    ("fault", "error"),
    [("1 / 0", "ZeroDivisionError"), ("os._exit(3)", "WorkerCrash"), ("sum(range(10**12))", "StepTimeout")],
)
def test_a_task_that_cannot_be_made_is_the_only_error(fault, error):
    run = play(env_args={"fault": fault}, step_timeout=3)
    assert [(each.example_id, each.error.error) for each in run.rollouts if each.error] == [(200, error)]
    assert run.summary.scored == 299
