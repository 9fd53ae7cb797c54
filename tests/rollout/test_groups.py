"""What must hold wherever a group is played: in a mix, in a worker, in this process and in a Game."""

import asyncio
import os
from pathlib import Path

import pytest
from support import play, write_module

import envyard as ey

OWN_GROUP_CODE = """
class Fussy(ey.SingleTurnEnv):
    def score_group(self, task, transcripts, scores):
        raise RuntimeError("It has no group rewards.")

def load_environment(kind):
    rows = [{"question": "q"}]
    parts = {
        "fussy": Fussy(rows, ey.Rubric([lambda: 0.5])),
        "ranked": ey.SingleTurnEnv(rows, ey.Rubric([lambda replies: list(range(len(replies)))])),
    }
    return parts.get(kind) or ey.Mix(parts)
"""


@pytest.mark.parametrize("mix", ["of parts", "of modules"])
def test_in_a_mix_only_those_with_group_rewards_score_groups(mix):
    module = write_module(OWN_GROUP_CODE)
    members = (f'[[env]]\nname = "{module}"\nargs = {{ kind = "{kind}" }}\n' for kind in ("fussy", "ranked"))
    Path("mix.toml").write_text("".join(members))
    env, args = (module, {"kind": "both"}) if mix == "of parts" else ("mix.toml", None)
    run = play(env, lambda _: "x", env_args=args, rollouts_per_example=2)
    assert [rollout.reward for rollout in run.rollouts] == [0.5, 0.5, 0, 1]


def test_a_forfeit_has_the_metrics_of_its_own_part():
    def exhausted():
        raise MemoryError

    def part(name):
        return ey.SingleTurnEnv(
            [{"question": "q"}], ey.Rubric([exhausted]), forfeit_reward=-1, forfeit_metrics={name: 0}
        )

    run = play(ey.Mix({"a": part("first"), "b": part("second")}), lambda _: "x")
    assert [rollout.metrics for rollout in run.rollouts] == [
        {name: 0, "forfeit": 1} for name in ("first", "second")
    ]


def test_a_game_is_graded_once_unless_it_has_gone_on():
    graded = []

    class Chat(ey.MultiTurnEnv):
        def env_response(self, messages, state):
            return "More."

    env = Chat([{"question": "q"}], ey.Rubric([lambda: graded.append(1) or len(graded)]))
    with ey.Game(env, env.task("eval", 0)) as game:
        game.reset()
        game.step("a")
        assert (game.score().reward, game.rollout().reward) == (1, 1)
        game.step("b")
        assert (game.rollout().reward, game.score().reward) == (2, 2)


@pytest.mark.parametrize("workers", [0, None])
def test_another_librarys_usage_error_is_one_rollouts_error(workers):
    source = """
    class UsageError(Exception): ...

    def fussy(answer):
        if answer:
            raise UsageError("no such flag")
        return 1

    def load_environment():
        return ey.SingleTurnEnv([{"question": "q", "answer": n} for n in (1, 0)], ey.Rubric([fussy]))
    """
    failed, fine = play(write_module(source), lambda _: "x", workers=workers, concurrency=1).rollouts
    assert (str(failed.error), failed.error.module[:6], fine.reward) == (
        "UsageError: no such flag",
        "custom",
        1,
    )


SCOPED = """
import anyio

class Scoped(ey.MultiTurnEnv):
    async def setup_state(self, state):
        state["group"] = await anyio.create_task_group().__aenter__()

    async def env_response(self, messages, state):
        await anyio.sleep(float(messages[-1]["content"]))
        return "More."

    async def cleanup(self, state):
        await state["group"].__aexit__(None, None, None)
        with open("closed", "a") as file:
            file.write("x")

def load_environment():
    return Scoped([{"question": str(n)} for n in range(3)], ey.Rubric([lambda: 1]), max_turns=2)
"""


@pytest.mark.parametrize("workers", [0, None])
def test_an_anyio_scope_lasts_from_setup_to_cleanup(workers):
    assert play(write_module(SCOPED), lambda _: "0.01", workers=workers).summary.avg_reward == 1
    assert Path("closed").read_text() == "xxx"


def test_the_scope_closes_after_a_time_out_too():
    """A call that waited too long is run once more, alone."""
    run = play(write_module(SCOPED), lambda _: "60", step_timeout=1)
    assert (run.summary.error_counts, Path("closed").read_text()) == ({"StepTimeout": 3}, "xxx" * 2)


def test_the_scope_closes_after_an_interruption_and_no_task_is_left():
    async def interrupt():
        evaluating = asyncio.create_task(ey.aevaluate(ey.load(module), model, save=False, progress=False))
        await asked.wait()
        await asyncio.sleep(0.1)
        evaluating.cancel()
        await asyncio.gather(evaluating, return_exceptions=True)
        await asyncio.sleep(0.01)
        return asyncio.all_tasks() - {asyncio.current_task()}

    module, asked = write_module(SCOPED), asyncio.Event()

    def model(_):
        asked.set()
        return "60"

    assert (asyncio.run(interrupt()), Path("closed").read_text()) == (set(), "xxx")


def test_the_scope_lasts_in_a_game():
    env = ey.load(write_module(SCOPED))
    with ey.Game(env, env.task("eval", 0)) as game:
        for _ in range(2):
            game.reset()
            game.step("0")
    assert os.path.getsize("closed") == 2
