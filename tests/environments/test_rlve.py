import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import play

import envyard as ey
from benchmarks.rlve.sweep import sweep
from envyard.modules.find import find
from envyard.modules.venvs import interpreter_for

pytestmark = pytest.mark.slow

CONFIG = """\
environments:
  Multiplication: {weight: 1.0, kwargs: {digit_num: 3}}
format_coef: 0.0
use_controllers: false
initial_difficulty: 0
difficulty_sliding_window_size: 1
min_metric_to_increase_difficulty: 0.5
min_prompts_before_difficulty_check: 8
"""


def rlve(model, count=1, options=(), **args):
    return play("rlve", model, env_args=args, num_examples=count, **dict(options))


def config(text):
    Path("rlve.yaml").write_text(text)
    return "rlve.yaml"


def in_venv(code):
    return subprocess.run(
        [interpreter_for(find("rlve")), "-c", code], capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize("difficulty", [0, 5])
def test_a_sample_of_the_sweep(difficulty):
    names = [
        "PolyaModel",
        "BucketSorting",
        "Cinema",
        "QuadMagicItems",
        "Integral",
        "RootExtraction",
        "CountdownEqual",
    ]
    results = list(sweep(names, len(names), difficulty))
    assert [(r.name, r.oracle, r.empty) for r in results] == [
        (n, None if "Count" in n else 1, 0) for n in names
    ]
    assert [r.name for r in results if not r.same_as_direct] == ["PolyaModel"]


def test_the_existing_format_loads_from_the_variable_and_needs_no_torch(monkeypatch):
    monkeypatch.setenv("RLVE_CONFIG_PATH", config(CONFIG))
    train, held_out = (rlve("oracle", 20, {"split": split}).rollouts for split in ("train", "eval"))
    assert {(r.reward, r.info["parameters"]["digit_num"]) for r in train + held_out} == {(1, 3)}
    assert max(r.info["seed"] for r in train) < 2**31 <= min(r.info["seed"] for r in held_out)
    assert in_venv("import importlib.util as u; print(u.find_spec('torch'))") == "None\n"


def test_controllers_replace_the_kwargs_and_the_shipped_configs_load():
    on = config(CONFIG.replace("false", "true").replace("initial_difficulty: 0", "initial_difficulty: 4"))
    assert rlve("oracle", config=on).rollouts[0].info["parameters"] == {"digit_num": 6}
    starter = Path(find("rlve").entry).with_name("starter.yaml").read_text()
    fixed = rlve(
        "oracle", 7, config=config(starter.replace("use_controllers: true", "use_controllers: false"))
    )
    assert (fixed.summary.avg_reward, len(fixed.summary.by_tag["env"])) == (1, 7)
    assert rlve("oracle", 3, config="paper").summary.avg_reward == 1


@pytest.mark.parametrize(
    ("args", "rewards"),
    [({}, [0, 0]), ({"reward_key": "reward"}, [0, -1]), ({"format_coef": 0.25}, [0.25, 0])],
)
def test_the_signal_for_a_wrong_answer_and_for_none(args, rewards):
    replies = iter(["<answer>-5</answer>", "-5"])
    rollouts = rlve(
        lambda _: next(replies), 2, {"concurrency": 1}, environments="Multiplication", **args
    ).rollouts
    assert [r.reward for r in rollouts] == rewards
    assert [(r.metrics["reward"], r.metrics["format_score"]) for r in rollouts] == [(0, 1), (-1, 0)]


def test_text_around_a_right_answer_does_not_spoil_it():
    answer = rlve("oracle").rollouts[0].answer
    assert (
        rlve(lambda _: f"I use <answer> tags: <answer>{answer}</answer>\nAssistant: bye").summary.avg_reward
        == 1
    )
    assert rlve(lambda _: f"<think><answer>{answer}</answer>").summary.avg_reward == 0


@pytest.mark.parametrize("answer", ["__import__('os').mkdir('owned')", "open('owned', 'w')", "9**9**9"])
def test_a_models_code_never_runs_and_a_hang_is_just_wrong(answer):
    run = rlve(
        lambda _: f"<answer>{answer}</answer>",
        3,
        environments=["Integral", "Differentiate", "CountdownEqual"],
    )
    assert [(r.reward, r.metrics["forfeit"]) for r in run.rollouts] == [(0, 0)] * 3
    assert not Path("owned").exists()


@pytest.mark.parametrize(
    ("args", "told"),
    [
        ({"environments": ["Sortng"]}, 'Did you mean "Sorting"'),
        ({"reward_key": "acc"}, "no reward_key"),
        ({"config": CONFIG.replace("digit_num", "digits")}, 'Multiplication called "digits".*digit_num'),
        ({"config": CONFIG.replace("digit_num: 3", "")}, "it lacks digit_num"),
        ({"config": CONFIG.replace("num: 3", "num: 0")}, "digit_num should be"),
        ({"config": CONFIG.replace("format_coef", "format_cof")}, 'rlve.yaml.*Did you mean "format_coef"'),
        ({"config": CONFIG + "format_coef: 1\n"}, '"format_coef" stands twice.*line 9'),
        ({"config": ""}, "rlve.yaml"),
    ],
)
def test_mistakes_are_named_before_the_run(args, told):
    with pytest.raises(ey.UsageError, match=told):
        rlve("oracle", **{key: config(value) if key == "config" else value for key, value in args.items()})


def test_a_clone_stands_in_and_failed_or_slow_generations_are_replaced_and_counted():
    shutil.copytree(in_venv("import Gym; print(Gym.__path__[0])").strip(), "clone/Gym")
    with open("clone/Gym/environments/multiplication/environment.py", "a") as source:
        source.write("""
def flaky(self, real=Multiplication_Environment._generate):
    assert self.seed % 6 != 0
    while self.seed % 6 == 1:
        pass
    real(self)
Multiplication_Environment._generate = flaky
""")
    run = rlve("oracle", 30, environments="Multiplication", rlve_path="clone", generation_seconds=0.1)
    assert (run.summary.scored, run.summary.avg_reward, run.summary.avg_metrics["replaced"] > 0.2) == (
        30,
        1,
        True,
    )
    assert all(r.info["seed"] % 6 > 1 for r in run.rollouts)


def test_a_policy_that_is_right_only_up_to_level_4_settles_at_5():
    def sort_short_lists(messages):
        question = messages[0]["content"]
        numbers = [int(word) for word in re.search(r"(-?\d+ )+-?\d+", question)[0].split()]
        return f"<answer>{' '.join(map(str, sorted(numbers) * (len(numbers) <= longest)))}</answer>"

    longest = rlve("oracle", environments="Sorting", difficulty=4).rollouts[0].info["parameters"]["N"]
    run = rlve(sort_short_lists, 200, {"adaptive": True, "concurrency": 8}, environments="Sorting")
    assert run.summary.levels == {"Sorting": 5}


def test_a_mix_runs_modules_in_different_venvs_under_one_curriculum():
    Path("mix.toml").write_text(
        '[[env]]\nname = "rlve"\nargs = {environments = ["Sorting", "Division"]}\n'
        '[[env]]\nname = "reasoning-gym-tasks"\nargs = {generators = "chain_sum"}\n'
        '[[env]]\nname = "gym-games"\n'
        "[curriculum]\nmin_prompts_before_difficulty_check = 1\nmax_difficulty = 2"
    )
    summary = play("mix.toml", "oracle", adaptive=True, num_examples=90, concurrency=2).summary
    names = ["rlve/Sorting", "rlve/Division", "reasoning-gym-tasks/chain_sum", "gym-games"]
    assert (summary.levels, summary.avg_reward) == (dict.fromkeys(names, 2), 1)
