import asyncio
import signal
from pathlib import Path

import pytest
from support import (
    DOUBLING,
    cli,
    doubling,
    lines_in,
    play,
    refusal,
    saved,
    start_cli,
    strict_json,
    wait_until,
    write_module,
)

import envyard as ey

LADDER = """
def load_environment(wrong=0):
    generate = lambda rng, difficulty: {"question": f"{difficulty} {rng.random()}", "answer": "yes"}
    rubric = ey.Rubric([lambda reply: 1 if reply == "yes" else wrong])
    return ey.SingleTurnEnv(generate=generate, rubric=rubric)
"""


def up_to(level):
    def model(messages):
        messages = messages["messages"] if isinstance(messages, dict) else messages
        return "yes" if int(messages[-1]["content"].split()[0]) <= level else "no"

    return model


def mix(text):
    write_module(LADDER, "mixes/ladder")
    write_module(DOUBLING, "mixes/doubling")
    Path("mixes/mix.toml").write_text(text)
    return "mixes/mix.toml"


TWO = '[[env]]\nname = "ladder.py"\nweight = 3\n\n[[env]]\nname = "doubling.py"\nargs = {n = 5}\n'


def test_a_mix_draws_by_weight_at_a_fixed_difficulty_and_resumes_without_its_file():
    file = mix(TWO + "[curriculum]\ninitial_difficulty = 2\nmin_prompts_before_difficulty_check = 1")
    result = strict_json(cli("eval", file, "-m", "oracle", "-n", 16, "-o", "run", "--json").stdout)
    assert {name: part["scored"] for name, part in result["by_tag"]["module"].items()} == {
        "doubling": 4,
        "ladder": 12,
    }
    assert (list(result["by_tag"]["env/difficulty"]), result["levels"], result["avg_reward"]) == (
        ["ladder/2"],
        {},
        1,
    )
    Path(file).unlink()
    assert ey.evaluate(resume="run", num_examples=40).summary.by_tag["module"]["doubling"].scored == 5


def test_each_member_keeps_its_own_kind_arguments_and_rule_for_passing():
    Path("p.csv").write_text("problem,answer\n0,1\n")
    members = '[[env]]\nname = "ladder.py"\nargs = {wrong = %d}\n'
    file = mix(
        members % -1
        + members % -2
        + '[[env]]\nname = "wordle"\n[[env]]\nname = "aime"\nargs = {path = "p.csv"}'
    )
    run = play(file, lambda _: "Answer: 1", num_examples=4)
    assert [(r.tags["module"], r.reward, len(r.turns)) for r in run.rollouts] == [
        ("ladder", -1, 1),
        ("ladder-2", -2, 1),
        ("wordle", 0, 6),
        ("aime", 1, 1),
    ]
    assert (run.summary.pass_at_k, run.summary.figures) == ({"1": 0.25}, {"aime/maj@1": 1})


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", r"one or more \[\[env\]\]"),
        ('[env]\nname = "wordle"', "double brackets"),
        ("[[env]\n", "not valid TOML.*line 1"),
        ('[[env]]\nname = "wordel"', 'Did you mean "wordle"'),
        ('[[env]]\nname = "wordle"\nwieght = 2', 'Did you mean "weight"'),
        ('[[env]]\nname = "wordle"\nweight = "2"', r"Expected `float`.*weight"),
        ('[[env]]\nname = "wordle"\nweight = 0', "weight above 0"),
        (TWO + "[curriculum]\nwindow = 2", 'no curriculum setting "window"'),
    ],
)
def test_a_bad_mix_is_refused_with_its_name(text, told):
    with pytest.raises(ey.UsageError, match=f"mix.toml.*{told}"):
        play(mix(text), "oracle")


@pytest.mark.parametrize("concurrency", [1, 16])
def test_a_policy_that_is_right_up_to_level_4_settles_at_5(concurrency):
    async def out_of_order(messages):
        await asyncio.sleep(float(messages[-1]["content"].split()[1]) / 500)
        return up_to(4)(messages)

    run = play(
        mix(TWO),
        out_of_order,
        adaptive=True,
        num_examples=500,
        rollouts_per_example=2,
        concurrency=concurrency,
    )
    assert run.summary.levels == {"ladder": 5}
    assert {r.tags.get("difficulty") for r in run.rollouts[-200:]} == {"2", "3", "4", "5", None}


def test_an_environment_without_levels_takes_no_difficulty():
    with pytest.raises(ey.UsageError, match="no difficulty levels"):
        play(write_module(DOUBLING), "oracle", adaptive=True)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_resumed_adaptive_run_draws_what_an_uninterrupted_one_does(endpoint, how):
    module, options = write_module(LADDER), {"num_examples": 80, "rollouts_per_example": 2, "concurrency": 1}
    whole = play(module, up_to(2), adaptive=True, seed=3, **options)
    endpoint.script = lambda body: asyncio.sleep(100 * (len(endpoint.bodies) == 62), up_to(2)(body))
    flags = ["-n", 80, "-r", 2, "-c", 1, "--seed", 3, "--adaptive", "-o", "run"]
    with start_cli("eval", module, *endpoint.flags, *flags) as run:
        wait_until(lambda: lines_in("run/results.jsonl") == 61 and len(endpoint.bodies) == 62)
        run.send_signal(how)
        run.communicate()
    assert ey.evaluate(resume="run").summary.levels == whole.summary.levels == {"custom": 3}
    assert [row["task_id"] for row in saved()] == [rollout.task_id for rollout in whole.rollouts]


def test_errors_in_an_adaptive_run_are_redone_at_their_own_difficulty(endpoint):
    def script(body):
        return refusal(500, "") if len(endpoint.bodies) == 2 else "yes"

    options = {"adaptive": True, "num_examples": 60, "concurrency": 1, "retries": 0}
    first = endpoint.play(write_module(LADDER), script, save=True, output_dir="run", **options)
    before = [row["task_id"] for row in saved()]
    assert (first.summary.errors, first.summary.levels["custom"] > 1) == (1, True)
    assert ey.evaluate(resume="run").summary.levels == first.summary.levels
    assert ([row["task_id"] for row in saved()], len(endpoint.bodies)) == (before, 61)


def test_a_mix_in_one_module_gives_its_parts_own_figures():
    class Counting(ey.SingleTurnEnv):
        def summarize(self, groups):
            return {"tasks": len(groups)}

    counting = Counting([{"question": "?", "answer": "0"}] * 2, ey.Rubric([lambda: 1]))
    run = play(ey.Mix({"counted": counting, "plain": doubling()}), "oracle")
    assert run.summary.figures == {"counted/tasks": 2}
